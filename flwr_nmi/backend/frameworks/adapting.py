"""Take a model of any supported framework as a torch module."""

import sys
from typing import Any

from sklearn.base import BaseEstimator
from torch import nn

from flwr_nmi.backend.frameworks.estimators import from_estimator
from flwr_nmi.backend.public_data.batches import Batch


def as_module(model: Any, batch: Batch) -> nn.Module:
    """Return the model as a torch module.

    `batch` holds public samples, with which a Keras model shows how its layers are run.

    Raise `TypeError` for anything but a model, and `ValueError` for one without weights.
    """
    keras = sys.modules.get("keras")  # an app that has a Keras model has imported it
    if keras and isinstance(model, keras.Model):  # under torch, it is an `nn.Module` too
        from flwr_nmi.backend.frameworks.keras_models import from_keras

        return from_keras(model, batch)
    if isinstance(model, BaseEstimator):
        return from_estimator(model)
    if not isinstance(model, nn.Module):
        raise TypeError(
            "model must be a torch.nn.Module instance, like Net(), a Keras 3 model, a scikit-learn "
            f"estimator, or else a FunctionModel(predict, weights); got {model!r:.60}"
        )
    return model
