"""The templates and rules under the key `gpu`, which any GPU can use."""
