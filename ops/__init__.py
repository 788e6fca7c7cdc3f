"""Pure array functions: attention, KV pages, rope, sampling and logprobs."""
