"""Tensor-parallel inference of Transformers models. docs/inference.md is the manual."""
