#include <fcntl.h>
#include <gtest/gtest.h>

#include <nearwire.hpp>
#include <sstream>

using namespace std::chrono_literals;

namespace {

std::string all_of(std::istream& in) { return {std::istreambuf_iterator<char>(in), {}}; }

std::string long_text() {
    std::string text;
    for (int number = 0; text.size() < 600'000; ++number) {
        text += std::to_string(number) + '\0';
    }
    return text;
}

bool is_reaped(pid_t pid) { return waitpid(pid, nullptr, WNOHANG) < 0 && errno == ECHILD; }

void shout(std::istream& in, std::ostream& out) {
    for (std::string line; std::getline(in, line);) {
        out << line << '!' << std::endl;
    }
}

class Reliable : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Schemes, Reliable,
                         testing::Values("shm", "shm?memory=anon", "file?capacity=128KiB", "pipe",
                                         "fifo", "unix", "tcp", "seqpacket", "dgram", "mq",
                                         "sysv"));

TEST_P(Reliable, AStreamKeepsEveryByteAndEnds) {
    auto ends = nearwire::channel(GetParam());
    const std::string text = long_text();
    std::thread writing([&] {
        nearwire::ostream out(std::move(ends.tx));
        out << 42 << ' ' << 2.5 << text;
    });
    nearwire::istream in(std::move(ends.rx));
    int whole = 0;
    char gap = 0;
    in >> whole;
    in.get(gap);
    const std::string rest = all_of(in);
    writing.join();
    EXPECT_EQ(whole, 42);
    EXPECT_TRUE(rest == "2.5" + text);
}

TEST_P(Reliable, ASubprocessTalksBothWaysAndGivesItsExitCode) {
    nearwire::Subprocess child(
        [](std::istream& in, std::ostream& out) {
            shout(in, out);
            out << long_text();
            return 3;
        },
        GetParam());
    std::string line;
    child.out() << "hello" << std::endl;
    std::getline(child.in(), line);
    EXPECT_EQ(line, "hello!");
    child.close();
    EXPECT_TRUE(all_of(child.in()) == long_text());
    EXPECT_EQ(child.wait(), 3);
}

TEST_P(Reliable, AKilledSubprocessIsLostAfterItsLastWords) {
    // A killed child would leave its System V queue behind.
    nearwire::Subprocess child(
        [](std::istream& in, std::ostream& out) {
            out << "last words" << std::endl;
            static_cast<nearwire::streambuf*>(in.rdbuf())->close_input();
            kill(getpid(), SIGKILL);
        },
        GetParam());
    std::string line;
    std::getline(child.in(), line);
    EXPECT_EQ(line, "last words");
    EXPECT_THROW(std::getline(child.in(), line), nearwire::PeerLost);
    EXPECT_THROW(for (;;) child.out() << long_text(), nearwire::Error);
    EXPECT_EQ(child.wait(), -SIGKILL);
}

TEST_P(Reliable, LeavingTheScopeLetsASubprocessFinishAndReapsIt) {
    auto done = nearwire::channel();
    auto token = std::move(done.tx).into_token();
    const std::string text = long_text();
    pid_t pid = 0;
    {
        nearwire::Subprocess child(
            [&](std::istream& in, std::ostream& out) {
                const std::string input = all_of(in);
                out << text << std::flush;
                token.open().send(input);
            },
            GetParam());
        child.out() << "not flushed";
        pid = child.pid();
    }
    EXPECT_TRUE(is_reaped(pid));
    EXPECT_EQ(done.rx.recv(10s).str(), "not flushed");
}

TEST(Stream, WhatCannotCarryAStreamIsRefusedBeforeAnyFork) {
    EXPECT_THROW(nearwire::ostream(nearwire::channel("udp").tx), nearwire::Error);
    EXPECT_THROW(nearwire::Subprocess(shout, "udp"), nearwire::Error);
    EXPECT_THROW(nearwire::Subprocess(shout, "pipe?framing=none"), nearwire::Error);
    EXPECT_TRUE(is_reaped(-1));
}

TEST(Stream, ATimeoutIsNotTheEndAndAMovedStreamGoesOn) {
    auto ends = nearwire::channel();
    nearwire::istream first(std::move(ends.rx));
    first.set_timeout(1ms);
    EXPECT_THROW(first.get(), nearwire::TimedOut);
    first.clear();
    nearwire::istream second(std::move(first));
    nearwire::ostream out(std::move(ends.tx));
    out << "late";
    out.close();
    EXPECT_THROW(out << "after the end", nearwire::Closed);
    EXPECT_EQ(all_of(second), "late");
}

TEST(Stream, OneThatLostBytesToATimeoutDoesNotLookWhole) {
    auto ends = nearwire::channel("shm?capacity=4KiB&max_message=100");
    nearwire::ostream out(std::move(ends.tx));
    out.set_timeout(1ms);
    // This inserter swallows exceptions.
    out << std::istringstream(long_text()).rdbuf();
    nearwire::istream in(std::move(ends.rx));
    in.ignore(3000);
    EXPECT_THROW(out.close(), nearwire::TimedOut);
    EXPECT_THROW(all_of(in), nearwire::PeerLost);
}

TEST(Stream, UnitbufWithAClosedPeerIsAnErrorAndNoAbort) {
    nearwire::ostream out(nearwire::channel().tx);
    EXPECT_THROW(out << std::unitbuf << "x", nearwire::Closed);
    nearwire::streambuf buffer(nearwire::channel().tx);
    std::ostream plain(&buffer);
    EXPECT_TRUE((plain << std::unitbuf << "x").bad());
}

TEST(Subprocess, ShortTimeoutsDoNotHideItsDeath) {
    nearwire::Subprocess child([](std::istream&, std::ostream&) { _exit(4); }, "mq");
    EXPECT_EQ(child.wait(), 4);
    static_cast<nearwire::streambuf*>(child.in().rdbuf())->set_read_timeout(1ms);
    EXPECT_THROW(child.in().get(), nearwire::PeerLost);
}

TEST(Subprocess, AWaitThatTimedOutCanBeRepeated) {
    auto go = nearwire::channel();
    auto token = std::move(go.rx).into_token();
    nearwire::Subprocess child(
        [&](std::istream& in, std::ostream&) {
            token.open().recv();
            return static_cast<int>(all_of(in).size());
        },
        "mq");
    // That fills the queue, and leaves no room for the mark of the end.
    for (int count = 0; count < 10; ++count) {
        child.out() << std::endl;
    }
    EXPECT_THROW(child.wait(10ms), nearwire::TimedOut);
    go.tx.send("go");
    EXPECT_EQ(child.wait(60s), 10);
}

TEST(Stream, ItsReceiverCanBeTakenBackForTheNextOne) {
    nearwire::Receiver rx("shm://cpp-streams-" + std::to_string(getpid()));
    for (const char* text : {"first", "second"}) {
        nearwire::ostream(nearwire::Sender(rx.address())) << text;
        nearwire::istream in(std::move(rx));
        EXPECT_EQ(all_of(in), text);
        rx = in.into_receiver();
        EXPECT_THROW(in.into_receiver(), nearwire::Error);
    }
}

TEST(Stream, AConnectionIsOneStreamBothWays) {
    auto listener = nearwire::listen("tcp://127.0.0.1:0");
    nearwire::iostream near(nearwire::connect(listener.address()));
    nearwire::iostream far(listener.accept());
    near << "one\ntwo\n";
    near.close();
    shout(far, far);
    far.close();
    EXPECT_EQ(all_of(near), "one!\ntwo!\n");
}

TEST(Subprocess, AnExceptionIsExitCodeOneAndCutsTheOutput) {
    nearwire::Subprocess child([](std::istream&, std::ostream& out) {
        out << "so far\n";
        throw std::runtime_error("as this test asks");
    });
    EXPECT_EQ(child.wait(), 1);
    std::string line;
    std::getline(child.in(), line);
    EXPECT_EQ(line, "so far");
    EXPECT_THROW(child.in().get(), nearwire::PeerLost);
}

TEST(Subprocess, OneThatNeverEndsIsKilledAndReaped) {
    pid_t pid = 0;
    {
        nearwire::Subprocess child([](std::istream&, std::ostream&) { pause(); });
        pid = child.pid();
        EXPECT_THROW(child.wait(10ms), nearwire::TimedOut);
    }
    EXPECT_TRUE(is_reaped(pid));
}

TEST(Subprocess, ALaterOneDoesNotKeepAnEarlierOnesPipeOpen) {
    std::vector<nearwire::Subprocess> children;
    children.emplace_back(shout, "pipe");
    children.emplace_back(shout, "pipe");
    EXPECT_EQ(children[0].wait(60s), 0);
    children[1].kill(SIGKILL);
    EXPECT_EQ(children[1].wait(), -SIGKILL);
}

// A user's own streambuf: a pipe, a byte at a time.
class Pipe : public std::streambuf {
public:
    Pipe() { EXPECT_EQ(pipe(ends_.data()), 0); }
    ~Pipe() override { std::for_each(ends_.begin(), ends_.end(), close); }

protected:
    int_type overflow(int_type next) override {
        const char byte = traits_type::to_char_type(next);
        return write(ends_[1], &byte, 1) == 1 ? next : traits_type::eof();
    }

    int_type underflow() override {
        setg(&byte_, &byte_, &byte_ + 1);
        return read(ends_[0], &byte_, 1) == 1 ? traits_type::to_int_type(byte_)
                                              : traits_type::eof();
    }

private:
    std::array<int, 2> ends_{};
    char byte_ = 0;
};

TEST(Subprocess, ItRunsOverTheUsersOwnStreambufs) {
    Pipe down;
    Pipe up;
    nearwire::Subprocess child(
        [](std::istream& in, std::ostream& out) {
            int number = 0;
            in >> number;
            out << 2 * number << '\n';
        },
        down, up);
    int doubled = 0;
    child.out() << 21 << std::endl;
    child.in() >> doubled;
    EXPECT_EQ(doubled, 42);
    EXPECT_EQ(child.wait(), 0);
}

}  // namespace
