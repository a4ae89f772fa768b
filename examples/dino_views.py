"""Train on DINO's views: two large and eight small ones of each image, cropped and augmented on the GPU.

    python examples/dino_views.py train.parquet

The views are DINO's. The training loop is only its outline, with a plain head and no schedules.
"""

import argparse
import copy

import torch
import torchvision
from torchvision.transforms import v2

from s3stream import DataLoader, S3ImageDataset
from s3stream.transforms import MultiCrop, Normalize, PerImage, RandomResizedCrop

SMALL_VIEWS, OUTPUTS = 8, 4096


def view_recipe(blur, solarize=0.0):
    """Return the augmentation of one view. The arguments are the probabilities of those steps."""
    steps = [
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], blur),
        v2.RandomSolarize(128, solarize),
        Normalize("imagenet", channels_last=True),
    ]
    return PerImage(v2.Compose(steps))


def make_loader(index, size, batch_size, device):
    large = RandomResizedCrop(size, scale=(0.4, 1.0), flip=True, interpolation="bicubic")
    small = RandomResizedCrop(size * 3 // 7, scale=(0.05, 0.4), flip=True, interpolation="bicubic")
    crops = MultiCrop([large] * 2 + [small] * SMALL_VIEWS)
    recipes = [view_recipe(1.0), view_recipe(0.1, solarize=0.2), *[view_recipe(0.5)] * SMALL_VIEWS]
    train = S3ImageDataset(index, crops, target=None, short_side=256, cache=True)
    return DataLoader(
        train, batch_size, shuffle=True, drop_last=True, device=device, crop="device", batch_transform=recipes
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=224, help="the side of the large views")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    student = torchvision.models.resnet50(num_classes=OUTPUTS).to(device, memory_format=torch.channels_last)
    teacher, center = copy.deepcopy(student), torch.zeros(OUTPUTS, device=device)
    optimizer = torch.optim.AdamW(student.parameters(), 5e-4 * arguments.batch_size / 256, weight_decay=0.04)
    with make_loader(arguments.train, arguments.size, arguments.batch_size, device) as loader:
        for epoch in range(arguments.epochs):
            for views in loader:
                large, small = torch.cat(views[:2]), torch.cat(views[2:])
                with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                    outputs = torch.cat([student(large), student(small)]).float()
                    with torch.no_grad():
                        taught = teacher(large).float()
                # The student predicts, from every other view, what the teacher sees in a large one.
                losses = [
                    torch.nn.functional.cross_entropy(output / 0.1, target)
                    for large_view, target in enumerate(((taught - center) / 0.04).softmax(1).chunk(2))
                    for view, output in enumerate(outputs.chunk(len(views)))
                    if view != large_view
                ]
                loss = torch.stack(losses).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                with torch.no_grad():
                    center.lerp_(taught.mean(0), 0.1)
                    for average, current in zip(teacher.parameters(), student.parameters(), strict=True):
                        average.lerp_(current, 0.004)
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    torch.save(teacher.state_dict(), "dino_teacher.pt")


if __name__ == "__main__":
    main()
