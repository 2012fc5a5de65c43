"""The trainer's loop drives JaxOperator, by every strategy, to what plain Optax learns alone."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_support import assert_close, assert_same_bits, assert_same_on_all_ranks

import libddp
import libddp.jax as lj
from libddp.trainer import Config, JaxOperator, Sum, get_loader

RANDOM = np.random.default_rng(0)
INPUTS, TARGETS = (RANDOM.normal(size=(17, width)).astype(np.float32) for width in (5, 3))
SAMPLES = list(zip(INPUTS, TARGETS, strict=True))
PARAMS = {
    name: {"w": RANDOM.normal(size=shape).astype(np.float32)}
    for name, shape in (("hidden", (5, 9)), ("out", (9, 3)))
}
SCHEDULE = {"init_value": 0.05, "end_value": 0.01, "transition_steps": 5}
# Two ranks make steps of 8, 8 and 1 samples, so one rank has nothing for the last.
SETTINGS = {
    "train_batch_size": 2,
    "accumulation_steps": 2,
    "clip_norm": 1.0,
    "optimizer": {"name": "optax.adamw", "params": {"weight_decay": 0.1}},
    "scheduler": {"name": "optax.linear_schedule", "params": SCHEDULE},
}


def dense(params, x):
    return x @ params["w"]


def squared_error(outputs, targets):
    return jnp.square(outputs - targets).mean()


class Regression(JaxOperator):
    def setup(self):
        self.params = jax.tree.map(lambda leaf: leaf + self.comm.rank, PARAMS)
        self.model = [lj.Layer(dense, "hidden"), jnp.tanh, lj.Layer(dense, "out")]
        self.loss_fn = squared_error
        self.metrics = {"positive": lambda outputs, _: Sum((outputs > 0).sum())}
        self.train_loader = get_loader(SAMPLES, self.settings.train_batch_size)
        self.validation_loader = get_loader(SAMPLES, 17)


def alone():
    """The parameters after two epochs, the second's loss, and the validation's metrics."""
    rule = optax.adamw(optax.linear_schedule(**SCHEDULE), weight_decay=0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), rule)

    def outputs(params):
        return jnp.tanh(INPUTS @ params["hidden"]["w"]) @ params["out"]["w"]

    @jax.jit
    def step(params, state, mask):
        loss, gradients = jax.value_and_grad(
            lambda params: jnp.square(outputs(params) - TARGETS).mean(1) @ mask / mask.sum()
        )(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss * mask.sum()

    params, state, losses = PARAMS, jax.jit(optimizer.init)(PARAMS), []
    for number in range(6):
        mask = (np.arange(17) // 8 == number % 3).astype(np.float32)
        params, state, loss = step(params, state, mask)
        losses.append(float(loss))
    found = np.asarray(jax.jit(outputs)(params))
    validation = {"loss": np.square(found - TARGETS).mean(), "positive": (found > 0).sum()}
    named = {f"{name}.w": np.asarray(layer["w"]) for name, layer in params.items()}
    return named, sum(losses[3:]) / 17, validation


def handed_on(expected, folder):
    """Each strategy makes a step or two, and the next one resumes from its checkpoint."""
    steps = {"allreduce": 1, "pipeline": 1, "sharded": 1, "byteps": 1, "parameter_server": 2}
    for strategy, count in steps.items():
        # Two stages are one replica, which takes both ranks' samples.
        sizes = {"train_batch_size": 4} if strategy == "pipeline" else {}
        with Regression(Config(**SETTINGS | sizes, strategy=strategy)) as operator:
            assert operator.load(folder) == (strategy != "allreduce")
            operator.train(count)
            operator.save(folder)
            parameters, validation = operator.get_parameters(), operator.validate()
            assert_same_on_all_ranks(parameters)
            if strategy == "pipeline":
                assert list(operator.params) == [["hidden"], ["out"]][operator.comm.rank]
                of_pipeline = parameters, validation
    assert_close((parameters, operator.history[-1].train["loss"], validation), expected)
    assert (operator.epoch, operator.steps) == (2, 6)

    with Regression(Config(**SETTINGS, strategy="parameter_server")) as operator:
        operator.set_parameters(of_pipeline[0])
        assert_close(operator.validate(), of_pipeline[1])
        operator.train(1)  # the servers have them too
        assert_close(operator.get_parameters(), of_pipeline[0], 0.06)
    assert "torch" not in sys.modules


def test_every_strategy_follows_one_process_through_checkpoints(run_jax, tmp_path):
    run_jax(2, handed_on, *run_jax(1, alone), tmp_path)


class Custom(Regression):
    """Has noise, a loss in 16 bits, an Optax optimizer and a moving average."""

    def setup(self):
        super().setup()
        self.optimizer, self.average, self.keys = optax.sgd(0.01, 0.9), 0.0, []

    def compute_loss(self, params, batch, key):
        assert params["out"]["w"].dtype == jnp.float16
        noise = 0 if key is None else jax.random.key_data(key)[0] % 8 / 8
        return super().compute_loss(params, (batch[0] + noise, batch[1]), None)["loss"]

    def compute_gradients(self, batch):
        self.keys.append(np.asarray(jax.random.key_data(self.key)))
        return super().compute_gradients(batch)

    def apply_gradients(self, gradients, weight):
        super().apply_gradients(gradients, weight)
        self.average = 0.5 * self.average + float(np.asarray(self.params["out"]["w"]).sum())

    def custom_state(self):
        return {"average": self.average}

    def load_custom_state(self, state):
        self.average = state["average"]


def resumed():
    operator = Custom(Config(strategy="sharded", precision="float16", train_batch_size=4))
    operator.train(8)
    assert float(operator.loss_scale) < 65536  # it overflowed at first
    assert not np.array_equal(operator.params["out"]["w"], PARAMS["out"]["w"])
    saved, ends = operator.state_dict(), []
    for _ in range(2):
        operator.train(4)
        ends.append((operator.get_parameters(), operator.average, operator.loss_scale))
        operator.load_state_dict(saved)
    assert_same_bits(*ends)
    return {key.tobytes() for key in operator.keys}


def test_a_custom_operator_resumes_to_the_same_bits(run_jax):
    first, second = run_jax(2, resumed)
    assert (len(first), len(second), first & second) == (12, 8, set())


def refusals():
    class Clipped(Regression):
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))

    for kind, settings, message in [
        (Regression, {}, "no Optax optimizer"),
        (Clipped, {"strategy": "parameter_server"}, "cannot take one of Optax's"),
        (Clipped, {"strategy": "pipeline"}, "combines the gradients of several layers"),
        (Clipped, {"strategy": "pipeline", "precision": "float16"}, "no loss scale"),
        (Custom, {"strategy": "pipeline"}, "cannot call compute_loss"),
    ]:
        with pytest.raises(libddp.ArgumentError, match=message):
            kind(Config(**settings))


def test_impossible_operators_are_refused_before_the_first_step(run_jax):
    run_jax(2, refusals)
