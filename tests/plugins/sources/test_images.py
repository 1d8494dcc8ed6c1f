import numpy as np

from zoo_samples import load_image_dataset, make_image_source, write_class_directories, write_noise_images


def test_image_source_gives_memory_mapped_embeddings_sorted_by_name():
    dataset = load_image_dataset(
        write_class_directories(), test=str(write_noise_images("new", ["a.png"])), views={"size": [8, 10]}
    )
    assert make_image_source("pets").gives == "embeddings"
    assert dataset.pool.names == dataset.layout.candidates == ("pixels_10x10", "pixels_8x8")
    shapes = [(type(values), values.dtype, values.shape) for values in dataset.pool.values]
    assert shapes == [(np.memmap, np.float32, (4, 300)), (np.memmap, np.float32, (4, 192))]
    assert (dataset.layout.task, dataset.layout.classes) == ("binary", ("cat", "dog"))
    assert [path.name for path in dataset.inputs] == ["00.png", "01.png", "02.png", "03.png", "a.png"]
    assert dataset.test(["pixels_8x8", "pixels_10x10"]).values[1].shape == (1, 300)
