"""An iceoryx2 service of fixed-size samples. To block, it needs an event service beside it."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from typing import Any

import iceoryx2 as iox2


class Topic:
    def __init__(self, name: str, size: int, subscribers: int, depth: int) -> None:
        """With a depth of 1, a slow subscriber gets the latest. Otherwise nothing is lost."""
        iox2.set_log_level(iox2.LogLevel.Error)
        # Its files go into the round's directory, or are named after it, so that they are removed.
        config, scratch = iox2.config.default(), tempfile.gettempdir()
        config.global_cfg.root_path = iox2.Path.new(scratch)
        config.global_cfg.prefix = iox2.FileName.new(os.path.basename(scratch))
        self.size, self.subscribers = size, subscribers
        self.node = iox2.NodeBuilder.new().config(config).create(iox2.ServiceType.Ipc)
        service = iox2.ServiceName.new(name)
        self.events = self.node.service_builder(service).event().open_or_create()
        self.samples = (
            self.node.service_builder(service)
            .publish_subscribe(iox2.Slice[ctypes.c_uint8])
            .payload_alignment(iox2.Alignment.new(64))
            .max_publishers(1)
            .max_subscribers(subscribers)
            .history_size(0)
            .subscriber_max_buffer_size(depth)
            .enable_safe_overflow(depth == 1)
            .open_or_create()
        )

    def subscribe(self, polls: bool) -> Callable[[], Any]:
        listener = self.events.listener_builder().create()
        take = self.samples.subscriber_builder().create().receive

        # A wait with no limit sometimes never ends in a stream.
        patience = iox2.Duration.from_millis(10)

        def receive() -> Any:
            while (sample := take()) is None:
                if not polls:
                    listener.timed_wait(patience)
            return sample

        return receive

    def publish(self, polls: bool) -> Callable[[Callable[[int], object]], None]:
        """What it gives takes a function that fills the sample at an address."""
        publisher = (
            self.samples.publisher_builder()
            .initial_max_slice_len(self.size)
            .backpressure_strategy(iox2.BackpressureStrategy.RetryUntilDelivered)
            .create()
        )
        while self.samples.dynamic_config.number_of_subscribers < self.subscribers:
            os.sched_yield()
        publisher.update_connections()
        notifier, size = self.events.notifier_builder().create(), self.size

        def send(fill: Callable[[int], object]) -> None:
            sample = publisher.loan_slice_uninit(size)
            fill(sample.payload_ptr)
            sample.assume_init().send()
            if not polls:
                notifier.notify()

        return send
