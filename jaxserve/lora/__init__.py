"""LoRA adapters that are served without merging, under the module names that vLLM has."""
