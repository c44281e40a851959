"""A pure-Python PTX emitter and kernel registry for LLM inference."""
