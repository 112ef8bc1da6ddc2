"""GIST straight from its definition, in NumPy: the oracle of the tests and the peer of the benchmark."""

import functools

import numpy as np


@functools.cache
def filters(width):
    x, y = np.meshgrid(*[np.fft.fftfreq(width)] * 2)
    bank = []
    for scale in range(4):
        for orientation in range(8):
            turn = np.angle(np.exp(1j * (np.arctan2(y, x) + orientation * np.pi / 8)))
            bank.append(np.exp(-3.5 * (np.hypot(x, y) / (0.3 / 1.85**scale) - 1) ** 2 - 2 * np.pi * turn**2))
    return bank


def numpy_gist(image):
    """[512] values for one square grey image."""
    image = image.astype(float) - image.min()
    image = np.pad(np.log1p(255 * image / image.max()), 5, "symmetric")
    x, y = np.meshgrid(*[np.fft.fftfreq(len(image), 1 / len(image))] * 2)
    low = np.exp(-(x**2 + y**2) / (4 / np.sqrt(np.log(2))) ** 2)
    detail = image - np.fft.ifft2(np.fft.fft2(image) * low).real
    image = (detail / (0.2 + np.sqrt(np.abs(np.fft.ifft2(np.fft.fft2(detail**2) * low)))))[5:-5, 5:-5]
    spectrum, block = np.fft.fft2(np.pad(image, 32, "symmetric")), len(image) // 4
    responses = (np.abs(np.fft.ifft2(spectrum * gain))[32:-32, 32:-32] for gain in filters(len(spectrum)))
    return np.ravel([response.reshape(4, block, 4, block).mean(axis=(1, 3)) for response in responses])
