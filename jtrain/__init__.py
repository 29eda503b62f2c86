"""Pure training transformations for JAX. One batch, any split: the same step."""

from jtrain import checkpoint, plot
from jtrain._core.batch import Batch, Loss
from jtrain._core.rows import Rows
from jtrain.data.dataset import DistributedDataset
from jtrain.nn.batchnorm import (
    BatchNormParams,
    BatchNormState,
    batchnorm_apply,
    batchnorm_init,
    batchnorm_v1,
    fold_batchnorm,
)
from jtrain.nn.conv import conv2d, im2col, max_pool
from jtrain.nn.lookup import lookup
from jtrain.optim.accumulate import accumulate, has_updated
from jtrain.optim.clip import clip_gradients
from jtrain.optim.controls import restart, set_hyperparams, status
from jtrain.optim.momentum import MomentumState, momentum, momentum_init, momentum_update
from jtrain.optim.settle import settle
from jtrain.optim.track import track_grad_stats
from jtrain.optim.trainer import momentum_sgd
from jtrain.optim.updates import apply_updates, densify
from jtrain.stats import GradientStats, format_stats, grad_stats
from jtrain.train.accumulate import Accumulated, accumulate_grads
from jtrain.train.check import check_split
from jtrain.train.evaluate import Evaluation, evaluate, recalibrate
from jtrain.train.info import StepInfo
from jtrain.train.step import TrainState, make_train_step, train_init

__all__ = [
    "Accumulated",
    "Batch",
    "BatchNormParams",
    "BatchNormState",
    "DistributedDataset",
    "Evaluation",
    "GradientStats",
    "Loss",
    "MomentumState",
    "Rows",
    "StepInfo",
    "TrainState",
    "accumulate",
    "accumulate_grads",
    "apply_updates",
    "batchnorm_apply",
    "batchnorm_init",
    "batchnorm_v1",
    "check_split",
    "checkpoint",
    "clip_gradients",
    "conv2d",
    "densify",
    "evaluate",
    "fold_batchnorm",
    "format_stats",
    "grad_stats",
    "has_updated",
    "im2col",
    "lookup",
    "make_train_step",
    "max_pool",
    "momentum",
    "momentum_init",
    "momentum_sgd",
    "momentum_update",
    "plot",
    "recalibrate",
    "restart",
    "set_hyperparams",
    "settle",
    "status",
    "track_grad_stats",
    "train_init",
]
