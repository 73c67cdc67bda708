"""Holding a whole model to the reference, with a bound on the worst token.

A near tie in a router can send a healthy back end to another expert. So the reference is made to take the
back end's routes, and the routes are checked on their own: each must be as good as a tie.
"""

from itertools import combinations
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import tiny
import torch
from torch.nn.functional import pad

from moeedge.backends.cpu.isa import choose_isa
from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reference
from moeedge.backends.reference.rounding import RoundedReference
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.decoder import run_body
from moeedge.model.names import FINAL_NORM
from moeedge.model.spec import Groups
from moeedge.store.folder import Folder
from moeedge.store.head import COARSE_HEAD, RESCORED_ROWS
from moeedge.store.migration import open_folder
from moeedge.store.weights import GROUP, HADAMARD


class Run(NamedTuple):
    ids: list
    logits: np.ndarray
    routes: list  # For each routed layer, [tokens, top_k].


class Int8Attention(RoundedReference):
    """It also rounds each rotated head of the queries, keys and values, after RoPE."""

    def _attend_one(self, *arguments):
        def rounded(heads, largest):
            groups = pad(heads, (0, -heads.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP)) @ torch.tensor(
                HADAMARD
            )
            step = groups.abs().amax((-1, -2), keepdim=True).clamp(min=1e-30) / largest
            return ((groups / step).round() * step @ torch.tensor(HADAMARD)).flatten(-2)[
                ..., : heads.shape[-1]
            ]

        def attend(query, key, value, *rest, **options):
            heads = rounded(query, choose_isa().largest_byte), rounded(key, 127), rounded(value, 127)
            return torch.nn.functional.scaled_dot_product_attention(*heads, *rest, **options)

        with patch("moeedge.backends.reference.operations.scaled_dot_product_attention", attend):
            return super()._attend_one(*arguments)


def rounding_of(family, model):
    """In these families, an INT8 KV cache adds as much error as the products. Others get no allowance."""
    is_sensitive = family in ("gemma4_text", "glm4_moe_lite", "deepseek_v2")
    return Int8Attention if is_sensitive and model.scheduler.backend.kv_dtype == "int8" else RoundedReference


def run(model, ids, decoded=0):
    """Prefills a prompt from an empty cache, and then decodes the last few tokens one by one."""
    prompt = len(ids) - decoded
    parts = [model.score(ids[:prompt])] if prompt else []
    parts += [model.score(ids[: last + 1], last) for last in range(prompt, len(ids))]
    routes = [np.concatenate(layer) for layer in zip(*(part.routes for part in parts), strict=True)]
    return Run(ids, np.concatenate([part.logits for part in parts]), routes)


def follow(ops, routes, more_heads=()):
    """The logits of each head on these routes, and each router's keys."""
    given, keys = iter(routes), []

    def choose(own_keys, router):
        keys.append(own_keys.numpy())
        experts = torch.tensor(next(given)).long()
        assert experts.shape[1] == router.top_k and (experts.sort().values.diff() > 0).all()
        return experts

    ops.choose = choose
    x = ops.normalise(run_body(ops, ops.spec), FINAL_NORM) * ops.spec.logit_scale
    return [ops.soft_cap(x @ ops.read(head).T).numpy() for head in (ops.spec.head, *more_heads)], keys


def token_errors(logits, exact, coarse):
    """Each token's error, over the spread of its logits.

    Rounding moves the edge of the shortlist a little, so near that edge and past it either head counts.
    """
    wrong, edge = np.abs(logits - exact), np.sort(coarse)[:, -min(RESCORED_ROWS // 2, coarse.shape[1])]
    wrong = np.where(coarse < edge[:, None], np.minimum(wrong, np.abs(logits - coarse)), wrong)
    return np.sqrt(np.square(wrong).mean(1)) / exact.std(1)


def shortfall(keys, experts, groups=None):
    """How far each token's worst choice is below the best that it left out, over the spread of the keys.

    With groups, it is the least such distance over every set of groups that the token could have kept.
    """
    groups, experts = groups or Groups(1, 1, 1), experts.astype(int)
    grouped = keys.reshape(len(keys), groups.count, -1)
    scores, worst = (
        np.sort(grouped)[..., -groups.summed :].mean(2),
        np.take_along_axis(keys, experts, 1).min(1),
    )
    least = np.inf
    for kept in combinations(range(groups.count), groups.kept):
        is_kept = np.isin(range(groups.count), kept)
        rest = np.where(is_kept[:, None], grouped, -np.inf).reshape(keys.shape)
        np.put_along_axis(rest, experts, -np.inf, 1)
        by_groups = scores[:, ~is_kept].max(1, initial=-np.inf) - scores[:, is_kept].min(1)
        is_possible = is_kept[experts // grouped.shape[2]].all(1)
        least = np.minimum(least, np.where(is_possible, np.maximum(rest.max(1) - worst, by_groups), np.inf))
    return least / keys.std()


def assert_follows(quantised, ran, *, within=None, slack=1, rounding=RoundedReference):
    """A back end that keeps its inputs in floating point gives `within`, a bound on its worst token.

    INT8 inputs cost a random DeltaNet ten times what they cost gpt-oss. So without `within`, the bounds come
    from rounding the reference's own inputs in the same way, on the same tokens and routes.
    """
    folder = quantised if isinstance(quantised, Folder) else open_folder(quantised)
    spec, read = folder.manifest.spec, folder.weight_reader()
    [exact, coarse], keys = follow(Reference(spec, dequantising(read), [ran.ids]), ran.routes, [COARSE_HEAD])
    errors = token_errors(ran.logits, exact, coarse)
    if within:
        worst, key_errors = within, [within] * len(keys)
    else:
        [rounded], rounded_keys = follow(rounding(spec, read, [ran.ids]), ran.routes)
        explained = slack * (token_errors(rounded, exact, exact) + 1e-3)
        assert errors.mean() < (1.1 + 2 / len(errors) ** 0.5) * explained.mean()
        worst = 2.5 * explained.max()
        # A tie can turn when the two keys move toward each other.
        key_errors = [
            2 * slack * np.abs(a - b).max() / a.std() for a, b in zip(keys, rounded_keys, strict=True)
        ]
    assert errors.max() < worst, f"token {errors.argmax()} is wrong"
    routers = [layer.mlp.router for layer in spec.layers if layer.mlp.router]
    for layer, experts, router, error in zip(keys, ran.routes, routers, key_errors, strict=True):
        assert shortfall(layer, experts, router.groups).max() < error, (
            "an expert was chosen over a clearly better one"
        )


def quantisation_error(checkpoint, quantised, ids):
    """Each token's KL from the original, when the quantised model takes the original's routes."""
    original, folder = Checkpoint(checkpoint), Folder(quantised)
    ops = Reference(original.spec, original.read, [ids])
    truth = ops.logits(run_body(ops, ops.spec))
    ours = Reference(original.spec, dequantising(folder.weight_reader()), [ids])
    [guess], _ = follow(ours, [each.numpy() for each in ops.routes])
    return tiny.divergence(truth, guess)
