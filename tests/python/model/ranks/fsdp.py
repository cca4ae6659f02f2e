"""Checks of two ranks under `fully_shard`, against the same model on one."""

import onnxruntime
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    CASES,
    FOLDER,
    LEARNED,
    RANK,
    SHARE,
    Block,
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
from safetensors.torch import load_file
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
from torch.utils.checkpoint import checkpoint

MESH = init_device_mesh("cpu", (2,))
HALF = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def shard(model, kind=Block, **options):
    for layer in [*(each for each in model.modules() if isinstance(each, kind)), model]:
        fully_shard(layer, mesh=MESH, **options)
    return model


def trained(model, ranks, deferred=True, **options):
    optimizer = sgd(model.parameters(), 0.5)
    if deferred:
        q.update_on_step(model, optimizer)
    train(model, optimizer, ranks, **options)
    return model


def check_training_gives_the_bits_of_one_rank():
    for index, options in enumerate(CASES):
        for deferred in True, False:
            kind = nn.Linear if (index + deferred) % 2 else Block
            # Without update_on_step, one rank would store each of the accumulated batches.
            with alone():
                expected = state_of(trained(network(**options), range(1 + deferred), deferred))
            model = trained(shard(network(**options), kind), [RANK * deferred], deferred)
            assert_same(state_of(model), expected, (options, deferred))


def check_ranks_pool_each_call_without_update_on_step():
    for options in LEARNED, CASES[2], CASES[4]:
        model, one = shard(network(**options)), network(**options)
        for step in range(3):
            model(batch(step, RANK)).sum().backward()
            with alone():
                one(torch.cat([batch(step, 0), batch(step, 1)]))
        assert_same(state_of(model[0]), state_of(one[0]), options)
        assert_ranks_agree(state_of(model))


def check_layers_in_different_units_share_a_learned_range():
    options = {**LEARNED, "weight": "int4", "share": SHARE}
    with alone():
        expected = trained(network(**options), [0, 1]).state_dict()
    for kind in Block, nn.Linear:
        found = trained(shard(network(**options), kind), [RANK]).state_dict()
        for name in filter(lambda name: name.endswith("range"), expected):
            # The peers' gradients are summed in another order.
            torch.testing.assert_close(found[name].full_tensor(), expected[name], rtol=1e-6, atol=0)


def check_a_policy_leaves_learned_ranges_in_float32():
    model, one = shard(network(**LEARNED), mp_policy=HALF), network(**LEARNED).bfloat16()
    for each in model, one:
        q.calibrate(each, [batch(0, 0).bfloat16()], "mse", weight_method="mse", progress=False)
    assert torch.equal(model.eval()(batch(1, 0)), one.eval()(batch(1, 0).bfloat16()))
    ranges = [state_of(each[1].gate.input_quantizer) for each in (model, one)]
    assert_same(*ranges)
    model.train()(batch(1, 0)).sum().backward()
    assert_same(state_of(model[1].gate.input_quantizer), ranges[0])
    before = state_of(model)
    after = state_of(trained(model, [RANK]))
    assert after["0.weight_quantizer.range"] != before["0.weight_quantizer.range"]
    assert_ranks_agree(after)


def check_recomputed_and_compiled_layers():
    for options in LEARNED, CASES[2]:
        expected = state_of(trained(shard(network(**options)), [RANK], False))
        model = network(**options)
        model[1].forward = lambda x, run=model[1].forward: checkpoint(run, x, use_reentrant=False)
        if options is LEARNED:
            model[2].compile(backend="aot_eager", fullgraph=True)
        assert_same(state_of(trained(shard(model), [RANK], False)), expected)


def check_calibration_pools_unequal_numbers_of_batches():
    batches = [batch(step, 0) for step in range(3)]
    for options, method in (LEARNED, "mse"), (CASES[2], "percentile"):
        methods = {"method": method, "weight_method": method, "progress": False}
        model = shard(network(**options))
        with pytest.raises([ValueError, RuntimeError][RANK], match="batches is empty"):
            q.calibrate(model, batches[:RANK], **methods)
        with pytest.raises(ZeroDivisionError):
            q.calibrate(model, batches, **methods, forward=fail_midway)
        q.calibrate(model, batches[RANK::2], **methods)
        with alone():
            one = trained(q.calibrate(network(**options), batches, **methods), [0, 1])
        assert_same(state_of(trained(model, [RANK])), state_of(one), options)


def fail_midway(model, x):
    with model[1].up.register_forward_pre_hook(lambda *_: 1 / 0):
        model(x)


def check_prepare_and_unprepare_after_fully_shard():
    model = shard(network(), nn.Linear)
    classes = [type(each).__bases__ for each in model.modules()]
    with pytest.raises(ValueError, match=r"taken over the model.*call prepare before"):
        q.prepare(model, **LEARNED)
    with alone():
        one = trained(network(**CASES[2]), [0, 1])
    assert_same(state_of(trained(q.prepare(model, **CASES[2]), [RANK])), state_of(one))
    assert q.summary(model) == q.summary(one)
    for each in model, one:
        q.unprepare(each, rounded=True)
    assert [type(each).__bases__ for each in model.modules()] == classes
    assert torch.equal(model(batch(0, 0)), one(batch(0, 0)))
    assert len(model._forward_hooks) == 1  # FSDP's own


def on_meta(options):
    return shard(q.prepare(network().to("meta"), **options))


def check_checkpoints_resume():
    for options in LEARNED, CASES[4]:
        model = shard(network(**options))
        optimizer = sgd(model.parameters(), 0.5)
        q.update_on_step(model, optimizer)
        train(model, optimizer, [RANK], range(2))
        saved = state_of(model)
        full = states.StateDictOptions(full_state_dict=True)
        whole = {k: v.clone() for k, v in states.get_model_state_dict(model, options=full).items()}
        folder = FOLDER / options["observer"]
        dcp.save(dict(enumerate(states.get_state_dict(model, optimizer))), checkpoint_id=folder)
        torch.save(model.state_dict(), FOLDER / f"{RANK}.pt")
        q.save_calibration(model, FOLDER / "ranges")
        train(model, optimizer, [RANK], [2])

        resumed = on_meta(options).to_empty(device="cpu")
        optimizer = sgd(resumed.parameters(), 0.5)
        q.update_on_step(resumed, optimizer)
        state = dict(enumerate(states.get_state_dict(resumed, optimizer)))
        dcp.load(state, checkpoint_id=folder)
        states.set_state_dict(
            resumed, optimizer, model_state_dict=state[0], optim_state_dict=state[1]
        )
        train(resumed, optimizer, [RANK], [2])
        assert_same(state_of(resumed), state_of(model))

        one, broadcast, assigned = network(**options), on_meta(options), on_meta(options)
        one.load_state_dict(whole)
        full.broadcast_from_rank0 = True
        states.set_model_state_dict(broadcast, {} if RANK else dict(whole), options=full)
        assigned.load_state_dict(torch.load(FOLDER / f"{RANK}.pt"), assign=True)
        for each in one, broadcast, assigned:
            assert_same(state_of(each), saved)
            assert torch.equal(each.eval()(batch(0, 0)), one(batch(0, 0)))
        fresh = q.load_calibration(shard(network(**options)), FOLDER / "ranges")
        one = q.load_calibration(network(**options), FOLDER / "ranges")
        assert_same(state_of(fresh), state_of(one))
        dist.barrier()


def check_files_are_those_of_one_rank():
    own, shared = FOLDER / f"{RANK}.safetensors", FOLDER / "both.safetensors"
    for options, kind in (LEARNED, Block), (CASES[2], nn.Linear), (CASES[3], Block):
        with alone():
            one = trained(network(**options), [0, 1]).eval()
            q.save_packed(one, own)
        model, x = trained(shard(network(**options), kind), [RANK]).eval(), batch(0, 0)
        assert torch.equal(model(x), one(x))
        q.save_packed(model, shared)
        assert packed(shared) == packed(own)
        for blank in shard(network(**options)), on_meta(options):
            assert torch.equal(q.load_packed(blank, shared).eval()(x), one(x))
        for each in model, one:
            q.unprepare(each, rounded=True)
        assert_same(state_of(model), state_of(one), options)
        assert torch.equal(model(x), one(x))
        dist.barrier()


def packed(path):
    return {
        name: each.flatten().view(torch.uint8).tolist() for name, each in load_file(path).items()
    }


def check_onnx():
    options = {**LEARNED, "weight": "int8:axis=out", "exclude": "*.experts"}
    model, x = trained(shard(network(**options), nn.Linear), [RANK]).eval(), batch(0, 0)
    expected, before = model(x).detach(), state_of(model)
    q.export_onnx(model, x, FOLDER / "both.onnx")
    session = onnxruntime.InferenceSession(FOLDER / "both.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected)
    assert_same(state_of(model), before)
    assert torch.equal(model(x), expected)


def check_a_model_in_bfloat16_with_a_unit_for_each_range():
    model = shard(network(**LEARNED).bfloat16(), q.FakeQuantize)
    with alone():
        one = trained(network(**LEARNED).bfloat16(), [0], cast=torch.Tensor.bfloat16)
    assert_same(state_of(trained(model, [0], cast=torch.Tensor.bfloat16)), state_of(one))


def check_two_axes_of_ranks():
    with alone():
        expected = state_of(trained(network(**LEARNED), [0, 1]))
    for shape in (2, 1), (1, 2):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        model = fully_shard(network(**LEARNED), mesh=mesh)
        assert_same(state_of(trained(model, [RANK])), expected)
        assert_ranks_agree(state_of(q.calibrate(model, [batch(0, RANK)], progress=False)))


def check_a_scaler_skips_on_one_rank_or_all():
    layer = q.prepare(nn.Linear(1, 1), activation="int8")
    optimizer, scaler = sgd(layer.parameters()), torch.amp.GradScaler("cpu")
    q.update_on_step(layer, optimizer)
    scaler.scale(layer(torch.tensor([1.0 + RANK])) * [1, torch.inf][RANK]).backward()
    scaler.step(optimizer)
    assert layer.input_quantizer.range == 1

    model, scaler = shard(network(**LEARNED)), torch.amp.GradScaler("cpu")
    optimizer = sgd(model.parameters())
    q.update_on_step(model, optimizer)
    for size, factor in (9.0, [1, torch.inf][RANK]), (1.0 + RANK, 1):
        model.zero_grad()
        scaler.scale(model(torch.full((1, 16), size)) * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    assert state_of(model)["0.input_quantizer.range"] == [[2], [0]]


def check_a_range_that_the_optimizer_lacks_is_refused():
    model = shard(network(**LEARNED))
    weights = [each for name, each in model.named_parameters() if "range" not in name]
    with pytest.raises(RuntimeError, match="no optimizer holds the learned range of"):
        train(model, sgd(weights), [RANK], range(12))


def check_tensor_parallelism_is_refused():
    plan = {"1.gate": parallel.ColwiseParallel()}
    model = parallel.parallelize_module(network(), MESH, plan)
    with pytest.raises(ValueError, match=r"cannot prepare 1\.gate: .* tensor parallelism"):
        q.prepare(model, "int8")
    assert "1.up.weight" in q.summary(q.prepare(model, "int8", exclude="1.gate")).quantized
    for style in parallel.ColwiseParallel(), parallel.RowwiseParallel():
        model = network(**LEARNED)
        with pytest.raises(ValueError, match=r"1\.gate: .* tensor parallelism"):
            parallel.parallelize_module(model, MESH, {"1.gate": style})
        assert_same(state_of(model), state_of(network(**LEARNED)))
    model = network(weight="int8")
    with pytest.raises(ValueError, match=r"0\.weight_quantizer .* tensor parallelism"):
        model[0].weight_quantizer(distribute_tensor(model[0].weight, MESH, [Shard(0)]))


def check_the_tensor_parallelism_of_transformers_is_refused():
    from transformers.distributed.tensor_parallel import ColwiseParallel

    model, style = network(weight="int8"), ColwiseParallel(output_layouts=Replicate())
    for name in "weight", "bias":
        style.shard_param(model[0], name, MESH)
    style.install_forward(model[0], MESH)
    # Without gradients, the quantizer is given a plain part of the weight.
    with torch.no_grad(), pytest.raises(ValueError, match=r"^0: .* tensor parallelism"):
        model(batch(0, 0))


def check_rounding_that_needs_a_new_parameter_is_refused():
    tied, normed = network(), network()
    tied[1].up.weight = tied[1].gate.weight
    nn.utils.parametrizations.weight_norm(normed[0])
    for model, name in (tied, "1.gate"), (normed, "0"):
        shard(q.prepare(model, "int4", exclude="1.up"))
        expected = model(batch(0, 0))
        with pytest.raises(ValueError, match=f"cannot round {name}.weight: .* fully_shard"):
            q.unprepare(model, rounded=True)
        assert torch.equal(model(batch(0, 0)), expected)


def check_the_manual():
    run_manual("torch")
