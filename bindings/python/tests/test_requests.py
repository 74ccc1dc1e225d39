"""No caller waits for a handler that raised, and no request fails while it can be answered."""

import textwrap

import pytest

import nearwire

SERVERS = {
    "leaves the loop": """
        while True:
            try:
                for request in server:
                    handle(request)
            except ValueError as error:
                kept.append(error)
    """,
    "is never back": """
        try:
            for request in server:
                handle(request)
        except ValueError as error:
            kept.append(error)
        input()
    """,
    "caught in the loop": """
        for request in server:
            with contextlib.suppress(ValueError):
                handle(request)
    """,
    "kept in the loop": """
        while True:
            request = server.recv()
            try:
                handle(request)
            except ValueError as error:
                kept.append(error)
    """,
    "pool": """
        pool = concurrent.futures.ThreadPoolExecutor()
        for request in server:
            kept.append(pool.submit(handle, request))
    """,
    "thread": """
        threading.excepthook = kept.append
        threading.Thread(target=lambda: handle(server.recv())).start()
        input()
    """,
    "serving task": """
        async def serve(server):
            request = await server.recv()
            handle(request)
        async def main():
            kept.append(asyncio.create_task(serve(aio.Server(server))))
            await asyncio.sleep(600)
        asyncio.run(main())
    """,
    "serving future": """
        def serve():
            with server:
                request = server.recv()
                handle(request)
        kept.append(concurrent.futures.ThreadPoolExecutor().submit(serve))
        input()
    """,
    "task": """
        async def task(request):
            handle(request)
        async def main():
            async for request in aio.Server(server):
                kept.append(asyncio.create_task(task(request)))
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("loop", SERVERS.values(), ids=SERVERS)
def test_a_handler_that_raises_does_not_hang_its_caller(python, loop):
    prelude = """
        import asyncio, concurrent.futures, contextlib, threading
        from nearwire import aio
        server, kept = nearwire.Server("shm://s"), []
        def handle(*requests):
            raise ValueError
    """
    python(textwrap.dedent(prelude) + textwrap.dedent(loop))
    with nearwire.Client("shm://s?connect_timeout=60s") as client:
        call = client.start(b"")
        with pytest.raises(nearwire.Unanswered):
            client.wait(call, 30)


def test_a_kept_request_outlasts_a_failed_loop_and_a_wait():
    kept = []
    with nearwire.Server("shm://s") as server, nearwire.Client("shm://s") as client:
        call = client.start(b"")
        with pytest.raises(ValueError):
            for request in server:
                kept.append(request)
                raise ValueError
        with pytest.raises(TimeoutError):
            request = server.recv(0.7)
        kept.pop().reply(b"late")
        assert client.wait(call, 30) == b"late"


def test_a_request_can_be_answered_after_its_loop_has_ended():
    with nearwire.Server("shm://s") as server, nearwire.Client("shm://s") as client:
        left, failed = client.start(b""), client.start(b"")
        for request in server:  # noqa: B007
            break
        request.reply(b"after break")
        try:
            with server:
                for request in server:
                    int(bytes(request))
        except ValueError:
            request.reply(b"after the exception")
        assert [client.wait(left), client.wait(failed)] == [b"after break", b"after the exception"]


LATE = {
    "timeout": """
        while True:
            try:
                request = server.recv(0.05)
            except nearwire.TimedOut:
                request.reply(b"late")
                break
    """,
    "timeout in a task": """
        async def main(server):
            while True:
                try:
                    request = await server.recv(0.05)
                except TimeoutError:
                    return request.reply(b"late")
        asyncio.run(main(aio.Server(server)))
    """,
    "timeout from outside": """
        async def main(server):
            while True:
                try:
                    async with asyncio.timeout(0.05):
                        request = await server.recv()
                except TimeoutError:
                    return request.reply(b"late")
        asyncio.run(main(aio.Server(server)))
    """,
    "closure after a failure": """
        def main():
            def answer():
                request.reply(b"late")
            try:
                for request in server:
                    raise ValueError
            except ValueError:
                answer()
        main()
    """,
    "global after a failure": """
        def answer():
            request.reply(b"late")
        try:
            for request in server:
                raise ValueError
        except ValueError:
            answer()
    """,
    "closure in a task": """
        async def main():
            async for request in aio.Server(server):
                async def answer():
                    await asyncio.sleep(0.05)
                    request.reply(b"late")
                task = asyncio.create_task(answer())
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("loop", LATE.values(), ids=LATE)
def test_a_request_that_the_program_can_still_reach_is_left_to_it(python, loop):
    prelude = """
        import asyncio
        from nearwire import aio
        server = nearwire.Server("shm://s")
        input()
    """
    server = python(textwrap.dedent(prelude) + textwrap.dedent(loop))
    with nearwire.Client("shm://s?connect_timeout=60s") as client:
        call = client.start(b"")
        print(file=server.stdin, flush=True)
        assert client.wait(call, 30) == b"late"


def test_a_requests_block_passes_on_its_exception():
    with nearwire.Server("shm://s") as server, nearwire.Client("shm://s") as client:
        failed, answered = client.start(b""), client.start(b"")
        with pytest.raises(KeyError), server.recv():
            raise KeyError("pear")
        with pytest.raises(KeyError), server.recv() as request:
            request.reply(b"in time")
            raise KeyError("pear")
        with pytest.raises(nearwire.Rejected) as caught:
            client.wait(failed)
        assert (caught.value.reason, client.wait(answered)) == ("KeyError: 'pear'", b"in time")
