"""Generation speed beside Transformers, DeepSpeed and llama.cpp."""
