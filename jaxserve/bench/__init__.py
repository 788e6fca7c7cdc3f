"""The workloads behind `jaxserve bench`."""
