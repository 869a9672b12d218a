"""Write Keras's image classifiers as tf2onnx converts them. Usage: export_keras.py DIR [NAME...]

Needs tensorflow-cpu and tf2onnx. The weights are seeded, with batch norm calibrated to keep activations at scale.
"""

import functools
import sys
from pathlib import Path

import keras
import tensorflow as tf
import tf2onnx

APPLICATIONS = {
    "tf_mobilenetv3": (functools.partial(keras.applications.MobileNetV3Large, include_preprocessing=False), 224),
    "tf_inceptionv3": (keras.applications.InceptionV3, 299),
    "tf_resnet50v2": (keras.applications.ResNet50V2, 224),
}


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or APPLICATIONS:
        if not (path := folder / f"{name}.onnx").exists():
            keras.utils.set_random_seed(0)
            build, side = APPLICATIONS[name]
            model = build(weights=None, input_shape=(side, side, 3), classifier_activation=None)
            for layer in model.layers:
                if isinstance(layer, keras.layers.BatchNormalization):
                    layer.momentum = 0.0
            model(tf.random.normal((8, side, side, 3)), training=True)
            inputs = [tf.TensorSpec((1, side, side, 3), name="x")]
            tf2onnx.convert.from_function(tf.function(model), inputs, opset=15, output_path=str(path))
        print(name, path.stat().st_size)


if __name__ == "__main__":
    main()
