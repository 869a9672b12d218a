"""Writes networks with seeded weights through Keras 3's own export."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from published import exporters


def _tagger() -> Any:
    """Recurrent layers that skip padding. Each becomes a loop."""
    characters = keras.Input((None,), dtype="int32", name="characters")
    x = layers.Embedding(256, 48, mask_zero=True, embeddings_initializer="glorot_normal")(characters)
    x = layers.Bidirectional(layers.LSTM(96, return_sequences=True))(x)
    x = layers.GRU(64, return_sequences=True)(x)
    return keras.Model([characters], layers.Dense(17)(x))


def _tabular() -> Any:
    """Numeric and categorical columns, with attention among the categories."""
    numbers = keras.Input((13,), name="numbers")
    categories = keras.Input((5,), dtype="int32", name="categories")
    embedded = layers.Embedding(50, 16, embeddings_initializer="glorot_normal")(categories)
    attended = layers.LayerNormalization()(embedded + layers.MultiHeadAttention(2, 8)(embedded, embedded))
    features = [
        layers.BatchNormalization()(keras.ops.log(numbers)),
        layers.Flatten()(attended),
        layers.CategoryEncoding(50, output_mode="multi_hot")(categories),
    ]
    x = layers.Dense(128, activation="mish")(layers.Concatenate()(features))
    x = layers.Dense(64, activation="selu")(x)
    return keras.Model([numbers, categories], layers.Dense(3, activation="softmax")(x))


def _unet() -> Any:
    """A U-Net with open sizes, and with the "same" padding that TensorFlow works out from them."""
    image = keras.Input((None, None, 3), name="image")
    x = layers.Rescaling(1 / 127.5, offset=-1)(image)
    skipped = []
    for channels in (16, 32, 64):
        x = layers.SeparableConv2D(channels, 3, padding="same", activation="swish")(x)
        skipped.append(layers.GroupNormalization(4)(x))
        x = layers.Conv2D(channels, 3, strides=2, padding="same", activation="relu")(skipped[-1])
    for skip in reversed(skipped):
        learned = layers.Conv2DTranspose(skip.shape[-1], 3, strides=2, padding="same", activation="relu")(x)
        x = layers.Concatenate()([learned, layers.UpSampling2D(interpolation="bilinear")(x), skip])
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
    return keras.Model([image], layers.Conv2D(5, 1)(x))


def _writer(build: Callable[[], Any]) -> exporters.Writer:
    def write(path: Path) -> None:
        keras.utils.set_random_seed(0)
        model = build()
        # Keras exports only a model that has been called.
        model([np.ones([size or 8 for size in each.shape], each.dtype) for each in model.inputs])
        signature = [tf.TensorSpec(each.shape, each.dtype, each.name) for each in model.inputs]
        model.export(str(path), format="onnx", input_signature=[signature], verbose=False)

    return write


WRITERS = {"keras_tagger": _writer(_tagger), "keras_tabular": _writer(_tabular), "keras_unet": _writer(_unet)}

if __name__ == "__main__":
    exporters.main("keras", WRITERS)
