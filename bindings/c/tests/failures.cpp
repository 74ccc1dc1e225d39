// A program that fails must look failed: to its receivers, its callers and its queue.

#include <gtest/gtest.h>

#include <nearwire.hpp>

using namespace std::chrono_literals;

namespace {

struct Failure {};

template <class Body>
void unwind(Body body) {
    EXPECT_THROW(body(), Failure);
}

// Runs `step` in a destructor, while an exception is in flight.
template <class Step>
void while_unwinding(Step step) {
    struct Guard {
        Step& step;
        ~Guard() { EXPECT_NO_THROW(step()); }
    };
    unwind([&] {
        const Guard guard{step};
        throw Failure();
    });
}

// The messages up to the first error, and then the kind of that error.
template <class Source>
std::string transcript(Source& source) {
    std::string text;
    try {
        for (;;) {
            text += source.recv(60s).str() + " ";
        }
    } catch (const nearwire::Closed&) {
        return text + "Closed";
    } catch (const nearwire::PeerLost&) {
        return text + "PeerLost";
    }
}

std::string all_of(std::istream& in) { return {std::istreambuf_iterator<char>(in), {}}; }

std::string unique_name() {
    return "cpp-failures-" + std::to_string(getpid()) + "-" +
           std::to_string(testing::UnitTest::GetInstance()->current_test_info()->line());
}

// Runs `child_main` in a forked child, which it must end.
template <class Main>
void in_child(Main child_main) {
    static_cast<void>(std::fflush(nullptr));
    const pid_t child = fork();
    if (child == 0) {
        // NOLINTNEXTLINE(bugprone-exception-escape): an exception is to find no handler.
        [&]() noexcept { child_main(); }();
    }
    ASSERT_EQ(waitpid(child, nullptr, 0), child);
}

TEST(Sender, AnAbortOrAnExceptionIsPeerLostAfterTheLastMessage) {
    for (const char* scheme : {"shm", "pipe", "fifo", "unix", "tcp", "seqpacket"}) {
        auto aborted = nearwire::channel(scheme);
        aborted.tx.send("one");
        aborted.tx.abort();
        EXPECT_EQ(transcript(aborted.rx), "one PeerLost") << scheme;

        auto unwound = nearwire::channel(scheme);
        unwind([&] {
            nearwire::Sender tx = std::move(unwound.tx);
            tx.send("one");
            throw Failure();
        });
        EXPECT_EQ(transcript(unwound.rx), "one PeerLost") << scheme;
    }
}

TEST(Sender, OneThatADestructorMakesForALastWordIsClean) {
    nearwire::Receiver rx("shm://" + unique_name());
    while_unwinding([&] {
        nearwire::Sender made(rx.address());
        nearwire::Sender moved = std::move(made);
        moved.send("goodbye");
    });
    EXPECT_EQ(transcript(rx), "goodbye Closed");
}

TEST(Sender, OneThatWasMadeDuringAnExceptionStillAbortsOnALaterOne) {
    nearwire::Receiver rx("shm://" + unique_name());
    std::unique_ptr<nearwire::Sender> tx;
    while_unwinding([&] { tx = std::make_unique<nearwire::Sender>(rx.address()); });
    unwind([&] {
        const nearwire::Sender moved = std::move(*tx);
        throw Failure();
    });
    EXPECT_EQ(transcript(rx), "PeerLost");

    while_unwinding([&] { tx = std::make_unique<nearwire::Sender>(rx.address()); });
    std::thread([&] { while_unwinding([&] { tx.reset(); }); }).join();
    EXPECT_EQ(transcript(rx), "PeerLost");
}

TEST(Sender, AStaticOneIsCleanOnlyIfTheProgramExitsWithZero) {
    nearwire::Receiver rx("shm://" + unique_name());
    for (const int status : {0, 3}) {
        in_child([&] {
            static nearwire::Sender tx(rx.address());
            tx.send("one");
            std::exit(status);
        });
        EXPECT_EQ(transcript(rx), status == 0 ? "one Closed" : "one PeerLost");
    }
}

TEST(Sender, OneThatIsMadeDuringAFailingExitIsClean) {
    static std::string name;
    name = "shm://" + unique_name();
    nearwire::Receiver rx(name);
    in_child([] {
        static_cast<void>(std::atexit([] {
            nearwire::Sender made(name);
            nearwire::Sender moved = std::move(made);
            moved.send("goodbye");
        }));
        std::exit(3);
    });
    EXPECT_EQ(transcript(rx), "goodbye Closed");
}

TEST(Sender, AnExceptionThatNobodyCatchesIsPeerLost) {
    nearwire::Receiver rx("shm://" + unique_name());
    in_child([&] {
        std::set_terminate([] { _exit(1); });
        nearwire::Sender tx(rx.address());
        tx.send("one");
        throw Failure();
    });
    EXPECT_EQ(transcript(rx), "one PeerLost");
}

TEST(Close, OneThatLosesMessagesThrowsAndStillCloses) {
    auto early = nearwire::channel();
    early.tx.send("never taken");
    early.tx.close();
    EXPECT_THROW(early.rx.close(), nearwire::Closed);
    EXPECT_FALSE(early.rx);

    const std::string path = testing::TempDir() + unique_name();
    nearwire::Sender tx("file://" + path + "?capacity=4KiB");
    tx.send("unreachable");
    ASSERT_EQ(unlink(path.c_str()), 0);
    EXPECT_THROW(tx.close(), nearwire::Error);
    EXPECT_NO_THROW(tx.close());
}

TEST(Publisher, AnExceptionIsPeerLostAfterTheLastMessage) {
    nearwire::Subscriber subscriber("shm://" + unique_name());
    unwind([] {
        nearwire::Publisher publisher("shm://" + unique_name());
        publisher.send("one");
        throw Failure();
    });
    EXPECT_EQ(transcript(subscriber), "one PeerLost");
}

TEST(Subscriber, FallingBehindIsLaggedWithTheCount) {
    nearwire::Subscriber subscriber("shm://" + unique_name());
    nearwire::Publisher publisher("shm://" + unique_name());
    for (int number = 0; number < 5000; ++number) {
        publisher.send(std::to_string(number));
    }
    try {
        subscriber.recv(60s);
        FAIL() << "nothing was thrown";
    } catch (const nearwire::Lagged& lagged) {
        EXPECT_EQ(lagged.status(), NW_LAGGED);
        EXPECT_EQ(subscriber.recv(60s).str(), std::to_string(lagged.missed()));
    }
}

TEST(Job, AnExceptionLeavesItInTheQueueUnlessItWasDone) {
    auto ends = nearwire::channel("file?capacity=4KiB");
    ends.tx.send("job");
    unwind([&] {
        const auto job = ends.rx.recv();
        throw Failure();
    });
    unwind([&] {
        std::vector<nearwire::Message> batch;
        batch.push_back(ends.rx.try_recv(60s).value_or(nearwire::Message()));
        throw Failure();
    });
    ends.rx.recv(60s).nack();
    unwind([&] {
        const auto job = ends.rx.recv(60s);
        EXPECT_EQ(job.deliveries(), 4U);
        job.ack();
        throw Failure();
    });
    ends.tx.drain(nearwire::at_once);
}

TEST(Job, OneThatIsDestroyedOrReplacedInTheOrdinaryWayIsDone) {
    auto ends = nearwire::channel("file?capacity=4KiB");
    for (const char* job : {"replaced", "destroyed", "taken by a destructor"}) {
        ends.tx.send(job);
    }
    {
        auto job = ends.rx.recv();
        job = ends.rx.recv();
    }
    while_unwinding([&] { ends.rx.recv(); });
    ends.tx.drain(nearwire::at_once);
}

TEST(Job, ACopiedOneIsDoneAtTheNextReceiveWaitOrCloseButOutlivesAnException) {
    const std::string path = testing::TempDir() + unique_name();
    const std::string address = "file://" + path + "?capacity=4KiB";
    nearwire::Sender(address).send_batch({"1", "2", "3", "4", "5"});
    char job[1] = {};
    const auto fail_after = [&](char expected, auto step) {
        unwind([&] {
            nearwire::Receiver rx(address);
            rx.recv_into(job, 60s);
            EXPECT_EQ(job[0], expected);
            step(rx);
            throw Failure();
        });
    };
    fail_after('1', [](auto&) {});
    fail_after('1', [](auto& rx) { rx.abort(); });
    fail_after('1', [&](auto& rx) { rx.recv_into(job, 60s); });
    fail_after('2', [](auto& rx) { rx.recv(60s).nack(); });
    fail_after('3', [](auto& rx) { nearwire::WaitSet().wait({rx}, 60s); });
    fail_after('4', [](auto& rx) { rx.close(); });
    fail_after('5', [](auto&) {});
    nearwire::Receiver(address).recv_into(job, 60s);
    EXPECT_FALSE(nearwire::Receiver(address).try_recv());
    EXPECT_EQ(unlink(path.c_str()), 0);
}

TEST(Job, OneThatOnlyAWaitSetHasSeenOutlivesAnException) {
    const std::string path = testing::TempDir() + unique_name();
    const std::string address = "file://" + path + "?capacity=4KiB";
    nearwire::Sender(address).send("job");
    unwind([&] {
        nearwire::Receiver rx(address);
        nearwire::WaitSet().wait({rx}, 60s);
        throw Failure();
    });
    EXPECT_EQ(nearwire::Receiver(address).recv(60s).str(), "job");
    EXPECT_EQ(unlink(path.c_str()), 0);
}

TEST(Request, AnExceptionFailsItsCall) {
    nearwire::Server server("shm://" + unique_name());
    nearwire::Client client("shm://" + unique_name());
    const auto call = client.start("work");
    unwind([&] {
        const auto request = server.recv();
        throw Failure();
    });
    try {
        client.wait(call, 60s);
        FAIL() << "nothing was thrown";
    } catch (const nearwire::Error& error) {
        EXPECT_EQ(error.status(), NW_UNANSWERED);
    }
}

class Broken : public std::streambuf {
    int_type underflow() override { throw Failure(); }
};

TEST(TwoWayStream, ASourceThatFailsCutsItButTheEndOfItsInputDoesNot) {
    for (const bool source_fails : {true, false}) {
        auto requests = nearwire::channel();
        auto replies = nearwire::channel();
        nearwire::ostream(std::move(requests.tx)) << "request\n";
        {
            nearwire::iostream io(nearwire::Ends{std::move(replies.tx), std::move(requests.rx)});
            Broken source;
            for (std::string word; io >> word;) {
                io << "reply" << std::flush;
                if (source_fails) {
                    io << &source;
                }
            }
        }
        nearwire::istream in(std::move(replies.rx));
        in.set_timeout(60s);
        if (source_fails) {
            EXPECT_THROW(all_of(in), nearwire::PeerLost);
        } else {
            EXPECT_EQ(all_of(in), "reply");
        }
    }
}

class FailedStream : public testing::TestWithParam<const char*> {
protected:
    void expect_cut() {
        nearwire::istream in(std::move(ends.rx));
        in.set_timeout(60s);
        EXPECT_THROW(all_of(in), nearwire::PeerLost);
    }

    nearwire::Ends ends = nearwire::channel(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Schemes, FailedStream,
                         testing::Values("shm", "file?capacity=128KiB", "pipe", "fifo", "unix",
                                         "tcp", "seqpacket", "dgram", "mq", "sysv"));

TEST_P(FailedStream, AnExceptionCutsIt) {
    unwind([&] {
        nearwire::ostream out(std::move(ends.tx));
        out << "half" << std::flush;
        throw Failure();
    });
    expect_cut();
}

TEST_P(FailedStream, ASourceThatFailsQuietlyCutsIt) {
    Broken source;
    {
        nearwire::ostream out(std::move(ends.tx));
        out << "half" << std::flush << &source << "discarded";
    }
    expect_cut();
}

TEST_P(FailedStream, AFlushThatFindsItFullCutsIt) {
    {
        nearwire::streambuf buffer(std::move(ends.tx));
        buffer.set_write_timeout(1ms);
        std::ostream out(&buffer);
        while (out << std::string(1000, 'x') << std::flush) {
        }
    }
    expect_cut();
}

}  // namespace
