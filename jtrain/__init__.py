"""Pure training transformations for JAX. One batch, any split: the same step."""

from jtrain import checkpoint, plot
from jtrain._src.autocast.api import autocast
from jtrain._src.core.batch import Batch, Loss
from jtrain._src.core.sharding import fsdp
from jtrain._src.data.dataset import DistributedDataset
from jtrain._src.data.mixture import mix
from jtrain._src.data.stream import stream
from jtrain._src.evaluation.api import evaluate, predict, recalibrate
from jtrain._src.evaluation.tally import Evaluation
from jtrain._src.microbatch.api import microbatch
from jtrain._src.microbatch.plan import Plan
from jtrain._src.microbatch.separable import separable
from jtrain._src.nn.batchnorm import (
    BatchNormParams,
    BatchNormState,
    batchnorm_apply,
    batchnorm_init,
    batchnorm_v1,
    fold_batchnorm,
)
from jtrain._src.nn.conv import conv2d, im2col, max_pool
from jtrain._src.optim.accumulate import accumulate, has_updated
from jtrain._src.optim.clip import clip_gradients
from jtrain._src.optim.controls import restart, set_hyperparams, status
from jtrain._src.optim.loss_scale import dynamic_loss_scale
from jtrain._src.optim.momentum import MomentumState, momentum, momentum_init, momentum_update
from jtrain._src.optim.settle import settle
from jtrain._src.optim.track import track_grad_stats
from jtrain._src.optim.trainer import momentum_sgd
from jtrain._src.optim.updates import apply_updates, densify
from jtrain._src.sparse.lookup import lookup
from jtrain._src.sparse.rows import Rows
from jtrain._src.stats import GradientStats, format_stats, grad_stats
from jtrain._src.targets.gpu import compile_only_devices
from jtrain._src.train.accumulate import Accumulated, accumulate_grads
from jtrain._src.train.check import check_split
from jtrain._src.train.info import StepInfo
from jtrain._src.train.state import TrainState, train_init
from jtrain._src.train.step import make_train_step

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
    "Plan",
    "Rows",
    "StepInfo",
    "TrainState",
    "accumulate",
    "accumulate_grads",
    "apply_updates",
    "autocast",
    "batchnorm_apply",
    "batchnorm_init",
    "batchnorm_v1",
    "check_split",
    "checkpoint",
    "clip_gradients",
    "compile_only_devices",
    "conv2d",
    "densify",
    "dynamic_loss_scale",
    "evaluate",
    "fold_batchnorm",
    "format_stats",
    "fsdp",
    "grad_stats",
    "has_updated",
    "im2col",
    "lookup",
    "make_train_step",
    "max_pool",
    "microbatch",
    "mix",
    "momentum",
    "momentum_init",
    "momentum_sgd",
    "momentum_update",
    "plot",
    "predict",
    "recalibrate",
    "restart",
    "separable",
    "set_hyperparams",
    "settle",
    "status",
    "stream",
    "track_grad_stats",
    "train_init",
]
