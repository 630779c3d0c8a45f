import jax
import numpy as np

import brojax
from tests.models.qwen_vl.support import asking, picture, write_video, write_vision_checkpoint
from tests.support import assert_close


def test_packed_videos_train_on_a_mesh_as_they_would_alone(tmp_path):
    """The two videos have the same frames, so only their order tells them apart."""
    folder = write_vision_checkpoint(tmp_path, "qwen3_vl")
    model, processor = brojax.load(folder), brojax.load_processor(folder)
    frames = [picture(8, 4, seed) for seed in range(4)]
    questions = {
        "f": asking({"video": write_video(tmp_path / "forward.mov", frames, fps=2)}),
        "b": asking({"video": frames[::-1]}),
        "i": asking(frames[0], {"video": frames[:1]}),
        "t": asking("?"),
    }
    rows = [{"prompt": asked, "completion": reply} for reply, asked in questions.items()]
    data = brojax.load_dataset(rows, processor, model, seq_len=128, batch_size=2)
    assert len(data) == 1
    assert (data(0)["_cells"] >= 0).any(1).all()

    chats = [[*asked, {"role": "assistant", "content": r}] for r, asked in questions.items()]
    arrays = processor(messages=chats, add_generation_prompt=False)
    ids, ends = arrays["input_ids"], arrays["attention_mask"].sum(1, keepdims=True)
    is_reply = (np.arange(ids.shape[1]) >= ends - 3) & (np.arange(ids.shape[1]) < ends - 1)
    alone = model.prepare(**arrays, labels=np.where(is_reply, ids, -100))
    loss = jax.jit(lambda model: model.loss(**alone))
    before = loss(model)

    mesh = jax.make_mesh((2,), ("data",))
    optimizer = brojax.optim.adam(1e-2)
    records = brojax.train(model, data, optimizer=optimizer, steps=60, mesh=mesh, progress=False)
    assert_close(records[0]["loss"], before)
    assert records[-1]["loss"] < np.log(2) / 16  # Confusing the two would cost ln 2 / 4.
