"""Takes the frames of bindings/c/examples/camera.cpp as NumPy arrays, without a copy.

python viewer.py [ADDRESS]
"""

import sys

import nearwire


def show(message: nearwire.Message) -> None:
    rgb, depth = message.arrays["rgb"], message.arrays["depth"]
    print(
        f"{message.meta['camera']} {message.meta['frame']}: {rgb.shape} {rgb.dtype},",
        f"brightness {rgb.mean():g}, nearest {depth.min():g} m, missed {message.missed}",
        flush=True,
    )


address = sys.argv[1] if len(sys.argv) > 1 else "shm://camera?depth=1"
try:
    with nearwire.Subscriber(address) as camera:
        for message in camera:  # until the camera closes
            show(message)
except nearwire.PeerLost as error:
    sys.exit(f"the camera has died: {error}")
except KeyboardInterrupt:
    sys.exit(130)
