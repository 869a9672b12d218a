"""The templates and rules under the key `cpu`, which any CPU can use."""
