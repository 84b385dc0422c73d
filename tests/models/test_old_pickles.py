"""Whole models that release 0.1.0 pickled after `apply_kernels` still open."""

import pickle

import pytest
import torch

FUNCTIONS = "attention._forward causal_loss._forward mlp._forward moe._forward norms._layer_forward norms._norm_forward"


def reference(path):
    module, _, name = path.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def test_the_weights_come_back_in_the_modules_own_class():
    layer = torch.nn.Linear(3, 2)
    patches = b"".join(reference(f"flag_gems.models.{each}") for each in FUNCTIONS.split())
    arguments = reference("torch.nn.Linear") + pickle.MARK + patches + pickle.TUPLE + pickle.TUPLE2
    state = pickle.dumps(layer.__getstate__(), 2).removesuffix(pickle.STOP)
    stored = reference("flag_gems.models.patching._new_instance") + arguments + pickle.REDUCE + state + pickle.BUILD
    with pytest.warns(UserWarning, match="apply_kernels"):
        loaded = pickle.loads(stored + pickle.STOP)
    assert type(loaded) is torch.nn.Linear and torch.equal(loaded(torch.ones(3)), layer(torch.ones(3)))
