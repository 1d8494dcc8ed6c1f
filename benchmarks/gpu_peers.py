"""The PyTorch peers of `gpu.py`: timm models in half precision and channels-last, fed by a DataLoader."""

import os
import time

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

IMAGE_SIZE = 224


def make_loader(directory, transform, batch_size, **options):
    """Workers return uint8 images, which is faster than normalizing them on the host."""
    dataset = datasets.ImageFolder(directory, transforms.Compose([*transform, transforms.PILToTensor()]))
    worker_count = len(os.sched_getaffinity(0))
    # This process was spawned, so its workers would be too, and would import PyTorch one after another.
    options["multiprocessing_context"] = "fork"
    return DataLoader(dataset, batch_size, num_workers=worker_count, pin_memory=True, **options)


def create_model(name, class_count):
    torch.backends.cudnn.benchmark = True
    return timm.create_model(name, num_classes=class_count).cuda().to(memory_format=torch.channels_last)


def normalize_images(images, dtype):
    return images.cuda(non_blocking=True).to(dtype, memory_format=torch.channels_last) / 127.5 - 1


def time_embedding(name, directory):
    """Return the total seconds, and those of a second pass, which excludes building and tuning the model."""
    start_time = time.perf_counter()
    model = create_model(name, 0).half().eval()
    loader = make_loader(directory, [transforms.Resize((IMAGE_SIZE, IMAGE_SIZE))], 128, persistent_workers=True)
    end_times = []
    for _ in range(2):
        with torch.inference_mode():
            torch.cat([model(normalize_images(images, torch.half)) for images, _ in loader]).float().cpu()
        end_times.append(time.perf_counter())
    return end_times[0] - start_time, end_times[1] - end_times[0]


def time_training(name, directory, batch_size):
    """Return the images per second of the second epoch, with AdamW and bfloat16 autocast."""
    model = create_model(name, 2).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    augmentation = [transforms.RandomResizedCrop(IMAGE_SIZE, (0.7, 1)), transforms.RandomHorizontalFlip()]
    loader = make_loader(directory, augmentation, batch_size, shuffle=True, drop_last=True, persistent_workers=True)
    for _ in range(2):
        start_time = time.perf_counter()
        for images, labels in loader:
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(normalize_images(images, torch.float))
                loss = torch.nn.functional.cross_entropy(logits, labels.cuda(non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()
    return len(loader) * batch_size / (time.perf_counter() - start_time)


def time_probe(x, y, epoch_count=10, batch_size=32):
    """Return the seconds of the paper's probe on one trial: two folds of batch normalization and a dense layer."""
    x, y = torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda()
    start_time = time.perf_counter()
    for fold in (0, 1):
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(x.shape[1]), torch.nn.Linear(x.shape[1], 2)).cuda()
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(epoch_count):
            for rows in (fold + 2 * torch.randperm(len(x) // 2, device="cuda")).split(batch_size):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
        (model.eval()(x[1 - fold :: 2]).argmax(1) == y[1 - fold :: 2]).sum().item()
    return time.perf_counter() - start_time
