"""Text in and out: tokenizers, chat templates and incremental decoding."""
