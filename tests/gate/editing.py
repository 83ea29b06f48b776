"""Changes to a tiny model's weights, in place."""

from safetensors.torch import load_file, save_file


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


def edit_tensor(folder, name, change):
    edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors[name])}))
