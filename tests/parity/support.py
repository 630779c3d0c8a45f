"""Writes tiny checkpoints with transformers, and compares brojax with it on them."""

import jax
import numpy as np
import torch
from safetensors.numpy import load_file

import brojax
from tests.support import assert_close, relative_error


def randomised(model, seed=0):
    """Give every weight a random value, norms and biases included."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.15 * torch.randn_like(weight))
    return model.eval()


def as_torch(arrays):
    tensors = {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}
    return {name: t.long() if t.dtype == torch.int32 else t for name, t in tensors.items()}


def assert_saves_what_it_loaded(model, folder):
    brojax.save(model, folder / "again")
    saved, loaded = (load_file(at / "model.safetensors") for at in (folder / "again", folder))
    np.testing.assert_equal(saved, loaded)


def assert_same_gradients(gradients, reference, folder, tolerance=1e-4):
    """Compare by name on disk: each library saves its gradients as if they were weights.

    `reference` has had its backward pass, and loses its weights.
    """
    brojax.save(gradients, folder / "ours")
    with torch.no_grad():
        for weight in reference.parameters():
            weight.copy_(torch.zeros_like(weight) if weight.grad is None else weight.grad)
    reference.save_pretrained(folder / "theirs")
    ours, theirs = (load_file(folder / name / "model.safetensors") for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    # Some true gradients vanish, such as that of a key's bias, and leave only rounding noise.
    noise = 1e-6 * max(np.abs(gradient).max() for gradient in theirs.values())
    for name, expected in theirs.items():
        error = relative_error(ours[name], expected)
        assert error <= tolerance or np.abs(ours[name] - expected).max() <= noise, (name, error)


def assert_same_logits_and_gradients(model, reference, arrays, folder):
    """`arrays` hold `attention_mask`. The targets are the real tokens that follow real ones."""
    real = arrays["attention_mask"].astype(bool)
    arrays = arrays | {"labels": np.where(real & np.roll(real, 1, 1), arrays["input_ids"], -100)}
    tensors = as_torch(arrays)
    expected = reference(**tensors)
    targets = tensors["labels"][:, 1:]
    picked = expected.logits[:, :-1].log_softmax(-1).gather(2, targets.clamp(0)[..., None])[..., 0]
    expected_log_probs = torch.nn.functional.pad(picked * (targets != -100), (1, 0))
    # One gradient serves both, so the two are of one size.
    weights = np.random.default_rng(0).standard_normal(real.shape, np.float32) / real.sum()
    (expected.loss + (torch.from_numpy(weights) * expected_log_probs).sum()).backward()

    def both(model, batch):
        loss, log_probs = model.loss(**batch), model.log_probs(**batch)
        return loss + (weights * log_probs).sum(), (model(**batch), loss, log_probs)

    run = jax.jit(jax.grad(both, has_aux=True))
    gradients, (logits, loss, log_probs) = run(model, model.prepare(**arrays))
    assert_close(log_probs, expected_log_probs.detach().numpy(), 1e-5)
    assert_close(np.asarray(logits)[real], expected.logits.detach().numpy()[real], 1e-5)
    assert_close(loss, expected.loss.item(), 1e-5)
    assert_same_gradients(gradients, reference, folder)
