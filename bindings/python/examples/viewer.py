"""Takes the frames of bindings/c/examples/camera.cpp as NumPy arrays, without a copy.

python viewer.py [ADDRESS]
"""

import sys

import nearwire

with nearwire.Subscriber(sys.argv[1] if len(sys.argv) > 1 else "shm://camera?depth=1") as camera:
    for message in camera:
        frame = message.array
        print(frame.shape, frame.dtype, f"brightness {frame.mean():g}, missed {message.missed}")
