"""The file for `swift rlhf --external_plugins`."""

from jaxserve.integrations.swift import use_jaxserve

use_jaxserve()
