"""The data that every other layer works on: indices, expressions, tensors, loop trees and flat kernels."""
