"""Checks of two ranks under Fleet's `sharding_degree`, against the same model on one."""

import numpy as np
import paddle
import pytest
from harness import (
    CASES,
    FOLDER,
    LEARNED,
    RANK,
    WORLD,
    alone,
    assert_ranks_agree,
    assert_same,
    batch,
    dist,
    network,
    nn,
    q,
    run_manual,
    sgd,
    state_of,
    train,
)
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from safetensors.numpy import load_file

STRATEGY = fleet.DistributedStrategy()
STRATEGY.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, "sharding_degree": 2}
fleet.init(is_collective=True, strategy=STRATEGY)


def sharded(model, deferred="after"):
    """`update_on_step` comes "before" or "after" Fleet has wrapped the optimizer, or never."""
    optimizer = sgd(model.parameters(), 0.5)
    if deferred == "before":
        q.update_on_step(model, optimizer)
    model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    if deferred == "after":
        q.update_on_step(model, optimizer)
    return model, optimizer


def trained_alone(model, deferred=True):
    with alone():
        optimizer = sgd(model.parameters(), 0.5)
        if deferred:
            q.update_on_step(model, optimizer)
        # Without update_on_step, one rank would store each of the accumulated batches.
        train(model, optimizer, range(1 + deferred))
    return model


def check_training_gives_the_bits_of_one_rank():
    for index, options in enumerate(CASES):
        for deferred in ["after", "before"][index % 2], None:
            one, model = trained_alone(network(**options), bool(deferred)), network(**options)
            train(*sharded(model, deferred), [RANK if deferred else 0])
            assert_same(state_of(model), state_of(one), (options, deferred))


def check_ranks_pool_each_call_without_update_on_step():
    for options in LEARNED, CASES[2], CASES[4]:
        model, one = network(**options), network(**options)
        wrapped = fleet.distributed_model(model)
        for step in range(3):
            wrapped(batch(step, RANK)).sum().backward()
            with alone():
                one(paddle.concat([batch(step, 0), batch(step, 1)]))
        assert_same(state_of(model[0]), state_of(one[0]), options)
        assert_ranks_agree(state_of(model))


def check_calibration_checkpoints_and_files():
    options = {**LEARNED, "weight": "int8:axis=out", "activation": "int8", "exclude": "*.experts"}
    batches, methods = [batch(step, 0) for step in range(3)], {"method": "mse", "progress": False}
    with alone():
        one = trained_alone(q.calibrate(network(**options), batches, **methods))
    model, optimizer = sharded(network(**options))
    q.calibrate(model, batches[RANK::2], **methods)
    train(model, optimizer, [RANK])
    assert_same(state_of(model), {f"_layers.{k}": v for k, v in state_of(one).items()})
    paddle.save(model.state_dict(), str(FOLDER / f"{RANK}.pdparams"))
    resumed, _ = sharded(network(**options))
    assert resumed.set_state_dict(paddle.load(str(FOLDER / f"{RANK}.pdparams"))) == ([], [])
    assert_same(state_of(resumed), state_of(model))

    x = batch(0, 0)
    for save in q.save_calibration, q.save_packed:
        save(one, FOLDER / str(RANK)), save(model, FOLDER / "both")
        own, both = (load_file(FOLDER / name) for name in (str(RANK), "both"))
        assert_same(*({k: v.tobytes() for k, v in each.items()} for each in (own, both)))
        dist.barrier()
    q.load_packed(resumed, FOLDER / "both")
    q.export(model, FOLDER / "graph", [x])
    dist.barrier()
    for each in one, resumed:
        each.eval()
    assert resumed(x).tolist() == one(x).tolist()
    np.testing.assert_allclose(paddle.jit.load(str(FOLDER / "graph"))(x), one(x), atol=1e-6)
    assert q.summary(model).left.keys() == {f"_layers.{name}" for name in q.summary(one).left}
    for each in model, one:
        q.unprepare(each, rounded=True)
    assert_same(state_of(model), {f"_layers.{k}": v for k, v in state_of(one).items()})


def check_learned_ranges_stand_still_only_if_frozen():
    model = network(**LEARNED)
    wrapped, optimizer = sharded(model)
    # Long enough for a search for the optimizer of each range, which one rank's inner one lacks.
    train(wrapped, optimizer, [RANK] * 9, range(2))
    q.freeze_observers(model)
    before = state_of(model[0].input_quantizer)
    train(wrapped, optimizer, [RANK], range(1))
    assert state_of(model[0].input_quantizer) == before
    q.freeze_observers(model, False)
    train(wrapped, optimizer, [RANK], range(1))
    assert state_of(model[0].input_quantizer)["range"] != before["range"]


def check_prepare_after_the_wrappers_and_removing_the_hook():
    model = network()
    wrapped, optimizer = sharded(model, None)
    before = dict(vars(optimizer))
    hook = q.update_on_step(q.prepare(wrapped, **CASES[2]), optimizer)
    train(wrapped, optimizer, [RANK])
    assert_same(state_of(model), state_of(trained_alone(network(**CASES[2]))))
    hook.remove()
    assert vars(optimizer).keys() == before.keys()


def check_learned_ranges_come_before_the_wrappers():
    model = network()
    wrapped, optimizer = sharded(model, None)
    with pytest.raises(ValueError, match="call prepare before them"):
        q.prepare(model, **LEARNED)
    del wrapped
    with pytest.raises(ValueError, match=r"before fleet.distributed_optimizer"):
        q.update_on_step(q.prepare(model, **LEARNED), optimizer)


def check_tensor_parallelism_is_refused():
    with pytest.MonkeyPatch.context() as patch:
        # Fleet seeds these layers by a generator that only a GPU has.
        patch.setattr(type(meta_parallel.get_rng_state_tracker()), "rng_state", lambda _: alone())
        layers = [
            meta_parallel.ColumnParallelLinear(4, 4, has_bias=True, mp_group=WORLD),
            meta_parallel.RowParallelLinear(4, 4, mp_group=WORLD),
            meta_parallel.VocabParallelEmbedding(4, 4, mp_group=WORLD),
            nn.Linear(4, 4),
        ]
    mesh = dist.ProcessMesh([0, 1])
    layers[-1].weight = dist.shard_tensor(layers[-1].weight, mesh, [dist.Shard(1)])
    for layer in layers:
        model = nn.Sequential(nn.Linear(4, 4), layer)
        with pytest.raises(ValueError, match=r"cannot prepare 1: .* tensor parallelism"):
            q.prepare(model, "int8")
        with pytest.raises(ValueError, match=r"cannot prepare 1: .* tensor parallelism"):
            q.prepare(model, "int8", exclude="1", outputs={"1": "int8"})
        assert list(q.summary(q.prepare(model, "int8", exclude="1")).quantized) == ["0.weight"]
    model[0].weight = dist.shard_tensor(model[0].weight, mesh, [dist.Shard(1)])
    with pytest.raises(ValueError, match=r"0.weight_quantizer .* tensor parallelism"):
        model[0](paddle.ones([1, 4]))


def check_the_manual():
    run_manual("paddle")
