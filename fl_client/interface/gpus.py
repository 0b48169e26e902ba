"""This machine's GPUs, as its clients would find them. Only a call imports torch."""


def count_gpus(device: str) -> int:
    """Returns how many GPUs --device stands for. Raises a UserError if it cannot be used."""
    from fl_client.compute import devices

    return devices.count_gpus(device)
