"""The recorder with CUDA graphs, on a real GPU. test_cuda_reenacted.py runs GraphsOnAnyDevice on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from cuda_support import Loop, header, relative_error, step_of, tf32_in


class GraphsOnAnyDevice:
    @pytest.mark.parametrize("what", ["forward pass", "loss scaling", "backward pass", "optimizer's step"])
    def test_capturing_a_recorded_step_is_refused(self, tmp_path, device, what):
        loop = Loop(device, loss_scale=4.0)
        loop.warm_up()
        work = {
            "forward pass": loop.passes,
            "loss scaling": lambda: loop.scaler.scale(loop.x.sum()),
            "backward pass": lambda: loop.model[0](loop.x).sum().backward(),
            "optimizer's step": loop.update,
        }[what]
        with pytest.raises(RuntimeError, match=f"{what} .*CUDA graph.*before lockstep.record"), loop.record(tmp_path):
            loop.capture(work)
        loop.record_eagerly(tmp_path, overwrite=True)
        assert header(tmp_path)["steps"] == 2

    def test_a_model_that_captures_its_own_dropout_is_refused(self, tmp_path, device):
        loop = Loop(device)

        def capture(layer, args):
            loop.capture(lambda: F.dropout(loop.x))

        loop.model[0].register_forward_pre_hook(capture)
        with pytest.raises(RuntimeError, match="dropout .*CUDA graph"), loop.record(tmp_path):
            loop.step()

    def test_the_loop_may_capture_a_draw_outside_the_model(self, tmp_path, device):
        loop = Loop(device)
        with loop.record(tmp_path):
            loop.step()
            loop.capture(lambda: torch.empty_like(loop.x).normal_())
            loop.step()
        assert header(tmp_path)["steps"] == 2

    def test_recording_inside_a_capture_is_refused(self, tmp_path, device):
        loop = Loop(device)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            loop.capture(loop.record(tmp_path).__enter__)
        assert not list(tmp_path.iterdir())

    def test_the_loop_may_capture_all_of_a_step_after_the_last_recorded_one(self, tmp_path, device):
        loop, eager = Loop(device, loss_scale=4.0), Loop(device, loss_scale=4.0)
        with loop.record(tmp_path, 1):
            loop.warm_up()
            loop.capture(loop.step).replay()
        eager.step()
        eager.step()
        assert relative_error(loop.model[0].weight.detach(), eager.model[0].weight.detach()) < 1e-5
        assert header(tmp_path)["steps"] == 1

    def test_replayed_passes_give_their_gradients_and_state(self, tmp_path, device):
        with tf32_in():
            Loop(device).record_replays(tmp_path / "fast")
            Loop(device).record_eagerly(tmp_path / "plain", follow=tmp_path / "fast")
        fast, plain = step_of(tmp_path / "fast", 1), step_of(tmp_path / "plain", 1)
        for key in ("grad/0.weight", "param/0.weight"):
            assert relative_error(fast[key], plain[key]) < 1e-5
        said = header(tmp_path / "fast")
        assert (said["precision"], "loss" in said["records"]) == ("float32", False)
        assert "own-noise" not in said["declares"]

    def test_a_replay_declares_the_tf32_that_it_may_hide(self, tmp_path, device):
        with tf32_in("rnn"):
            Loop(device).record_replays(tmp_path)
        assert header(tmp_path)["precision"] == "tf32"

    def test_replayed_passes_with_dropout_are_refused(self, tmp_path, device):
        with pytest.raises(RuntimeError, match="CUDA graph that draws random numbers.*make_graphed_callables"):
            Loop(device, dropout=0.5).record_replays(tmp_path)

    def test_noise_from_a_replay_beside_the_model_is_declared(self, tmp_path, device):
        loop = Loop(device)
        graph = loop.capture(loop.x.normal_)
        with loop.record(tmp_path, 1):
            graph.replay()
            loop.step()
        assert "own-noise" in header(tmp_path)["declares"]

    @pytest.mark.parametrize("start", [0, 1])
    def test_a_replayed_update_is_refused(self, tmp_path, device, start):
        loop = Loop(device)
        loop.warm_up()
        graph = loop.capture(loop.step)
        with pytest.raises(RuntimeError, match=r"CUDA graph.*optimizer.step\(\)"), loop.record(tmp_path, start=start):
            graph.replay()

    def test_an_optimizer_may_replay_a_graph_inside_its_step(self, tmp_path, device):
        class Replaying(torch.optim.Optimizer):
            def step(self):
                graph.replay()

        loop = Loop(device)
        loop.warm_up()
        graph = loop.capture(loop.update)
        loop.optimizer = Replaying(loop.model.parameters(), {})
        with loop.record(tmp_path, 1):
            loop.optimizer.step()
        assert header(tmp_path)["steps"] == 1


class TestGraphs(GraphsOnAnyDevice):
    def test_a_graphed_callable_is_recorded_in_full(self, tmp_path, device):
        graphed = Loop(device)
        torch.cuda.make_graphed_callables(graphed.model, (graphed.x,))
        with graphed.record(tmp_path / "fast"):
            for _ in range(2):
                graphed.step()
        plain = Loop(device)
        with plain.record(tmp_path / "plain"):
            for _ in range(2):
                plain.step()
        for key in ("output/0", "loss", "grad/0.weight", "param/0.weight"):
            assert relative_error(step_of(tmp_path / "fast", 1)[key], step_of(tmp_path / "plain", 1)[key]) < 1e-5
