"""Uses a broker with nats-py. The argument is CREDENTIALS@HOST:PORT, and ca.pem is trusted."""

import asyncio
import ssl
import sys

import nats
import nats.errors
import nats.js.errors


async def fails(call, kind):
    try:
        await call
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


async def main(place):
    tls, back = ssl.create_default_context(cafile="ca.pem"), asyncio.Event()

    async def reconnected():
        back.set()

    async def ignore(_):
        pass

    wrong = "nats://" + place.replace("right", "wrong")
    refused = nats.connect(wrong, tls=tls, allow_reconnect=False, error_cb=ignore)
    assert "Authorization Violation" in str(await fails(refused, nats.errors.Error))
    client = await nats.connect(
        "nats://" + place,
        tls=tls,
        reconnected_cb=reconnected,
        error_cb=ignore,
        reconnect_time_wait=0.05,
        max_reconnect_attempts=-1,
    )

    news = await client.subscribe("news.*")
    await client.publish("news.a", b"hello", headers={"Kind": "test"})
    message = await news.next_msg(60)
    assert (message.subject, message.data, message.headers) == (
        "news.a",
        b"hello",
        {"Kind": "test"},
    )

    shares = [0, 0]
    for member in range(2):

        async def answer(request, member=member):
            shares[member] += 1
            await request.respond(request.data)

        await client.subscribe("echo", queue="group", cb=answer)
    for number in range(100):
        assert (await client.request("echo", bytes([number]), 60)).data == bytes([number])
    assert sum(shares) == 100 and min(shares) > 0

    assert (await client.request("work.up", b"shout", 60)).data == b"SHOUT"
    await fails(client.request("nobody", b"", 60), nats.errors.NoRespondersError)
    await fails(client.jetstream().account_info(), nats.js.errors.ServiceUnavailableError)

    print("restart", flush=True)
    await asyncio.wait_for(back.wait(), 60)
    await client.publish("news.b", b"again")
    assert (await news.next_msg(60)).data == b"again"
    await client.close()
    print("passed")


asyncio.run(main(sys.argv[1]))
