#include <gtest/gtest.h>
#include <poll.h>

#include <nearwire.hpp>

using namespace std::chrono_literals;

namespace {

template <class... T>
constexpr bool move_only =
    (... && (std::is_nothrow_move_constructible_v<T> && std::is_nothrow_move_assignable_v<T> &&
             !std::is_copy_constructible_v<T>));

static_assert(
    move_only<nearwire::Sender, nearwire::Receiver, nearwire::Listener, nearwire::Publisher,
              nearwire::Subscriber, nearwire::Server, nearwire::Client, nearwire::Message,
              nearwire::Request, nearwire::Loan, nearwire::Subprocess>);

static_assert(nearwire::Timeout(1.5s).nanoseconds() == 1'500'000'000);
static_assert(nearwire::Timeout(-1s).nanoseconds() == 0);
static_assert(nearwire::Timeout(std::chrono::hours::max()).nanoseconds() == NW_FOREVER);

static_assert(!std::is_convertible_v<char (&)[8], nearwire::Bytes>);
static_assert(!std::is_convertible_v<std::vector<std::string_view>, nearwire::Bytes>);
static_assert(!std::is_constructible_v<nearwire::Array, nearwire::Message>);
static_assert(std::is_same_v<decltype(nearwire::Receiver().recv().str()), std::string>);

std::string address() {
    return "shm://cpp-" + std::to_string(getpid()) + "-" +
           std::to_string(testing::UnitTest::GetInstance()->current_test_info()->line());
}

template <class Call>
nearwire::Error error_of(Call call) {
    try {
        call();
    } catch (const nearwire::Error& error) {
        return error;
    }
    return {NW_OK, 0, "nothing was thrown"};
}

bool is_readable(int fd, int milliseconds) {
    pollfd entry{fd, POLLIN, 0};
    return poll(&entry, 1, milliseconds) == 1;
}

TEST(Channel, EverySchemeCarriesMessagesLoansAndArrays) {
    for (const char* scheme : {"shm", "file?capacity=64KiB", "pipe", "fifo", "unix", "tcp",
                               "seqpacket", "dgram", "udp", "mq", "sysv"}) {
        SCOPED_TRACE(scheme);
        auto [tx, rx] = nearwire::channel(scheme);
        tx.send("hello");
        tx.send(std::vector<std::uint16_t>{1, 2, 3});
        auto loan = tx.loan(100);
        std::fill(loan.begin(), loan.end(), 'x');
        loan.truncate(2);
        tx.send_loan(std::move(loan));
        const std::array<double, 6> numbers{1, 2, 3, 4, 5, 6};
        tx.send_array(numbers.data(), {2, 3});

        EXPECT_EQ(rx.recv(10s).str(), "hello");
        EXPECT_EQ(rx.recv(10s).size(), 6U);
        EXPECT_EQ(rx.recv(10s).str(), "xx");
        const auto message = rx.recv(10s);
        EXPECT_EQ(message.array().shape(), (nearwire::Shape{2, 3}));
        EXPECT_EQ(message.array().items<double>()[5], 6);
        EXPECT_FALSE(rx.try_recv());
    }
}

TEST(Channel, ExceptionsCarryTheErrnoAndTheCause) {
    const nearwire::Receiver rx(address());
    const auto in_use = error_of([] { nearwire::Receiver{address()}; });
    EXPECT_EQ(in_use.status(), NW_IN_USE);
    EXPECT_EQ(in_use.code(), std::errc::address_in_use);
    EXPECT_EQ(std::string(in_use.what()).rfind(address() + ": open: ", 0), 0U);
    EXPECT_EQ(error_of([] { nearwire::Receiver{"unix:///dev/null/a"}; }).code(),
              std::errc::not_a_directory);
    EXPECT_EQ(error_of([] { nearwire::channel(std::string("shm\0x", 5)); }).status(),
              NW_INVALID_ARGUMENT);
}

TEST(Channel, TimeoutsPassAndACloseComesAfterTheLastMessage) {
    auto ends = nearwire::channel("shm?capacity=4KiB");
    const auto start = std::chrono::steady_clock::now();
    EXPECT_THROW(ends.rx.recv(30ms), nearwire::TimedOut);
    EXPECT_GE(std::chrono::steady_clock::now() - start, 30ms);
    int sent = 0;
    while (ends.tx.try_send("a")) {
        ++sent;
    }
    EXPECT_THROW(ends.tx.send("a", 1ms), nearwire::TimedOut);
    EXPECT_THROW(ends.tx.drain(1ms), nearwire::TimedOut);
    ends.tx.close();
    EXPECT_EQ(error_of([&] { ends.tx.send("a"); }).status(), NW_INVALID_ARGUMENT);
    for (; sent > 0; --sent) {
        ASSERT_EQ(ends.rx.recv().str(), "a");
    }
    EXPECT_THROW(ends.rx.recv(), nearwire::Closed);
}

TEST(Channel, AListenerGivesEndsBothWaysWithTagsAndDescriptors) {
    auto listener = nearwire::listen(address());
    EXPECT_FALSE(listener.try_accept());
    auto [tx, rx] = nearwire::connect(listener.address());
    EXPECT_TRUE(is_readable(listener.descriptor(), 10'000));
    auto accepted = listener.accept(10s);

    std::array<int, 2> pipe_ends{};
    ASSERT_EQ(pipe(pipe_ends.data()), 0);
    tx.send_with_fds("take it", {pipe_ends[1]});
    const auto fds = accepted.rx.recv().take_fds();
    ASSERT_EQ(fds.size(), 1U);
    EXPECT_EQ(write(fds[0], "x", 1), 1);
    EXPECT_TRUE(is_readable(pipe_ends[0], 0));
    for (const int fd : {fds[0], pipe_ends[0], pipe_ends[1]}) {
        close(fd);
    }

    accepted.tx.send_tagged(7, "back");
    EXPECT_TRUE(is_readable(rx.descriptor(), 10'000));
    EXPECT_EQ(rx.recv().tag(), 7);
}

TEST(Channel, ASpawnedProgramThatNeverAnswersIsLost) {
    auto child = nearwire::spawn({"sh", "-c", "exit 3"});
    EXPECT_THROW(child.rx.recv(60s), nearwire::PeerLost);
    int status = 0;
    ASSERT_EQ(waitpid(child.pid, &status, 0), child.pid);
    EXPECT_EQ(WEXITSTATUS(status), 3);
    EXPECT_EQ(error_of([] { nearwire::parent(); }).status(), NW_NOT_FOUND);
}

TEST(Array, ItemsOfAnotherTypeAndPlainBytesAreRefused) {
    struct Point {
        float x, y;
    };
    const std::string dtype =
        R"({"names":["x","y"],"formats":["<f4","<f4"],"offsets":[0,4],"itemsize":8})";
    auto ends = nearwire::channel();
    auto points = ends.tx.loan_array<Point>({1}, dtype);
    *points.items() = {1, 2};
    ends.tx.send_loan(std::move(points));
    ends.tx.send("plain");

    const auto array = ends.rx.recv();
    EXPECT_EQ(array.array().items<Point>(dtype)->y, 2);
    EXPECT_EQ(error_of([&] { array.array().items<double>(); }).status(), NW_INVALID_DATA);
    const auto plain = ends.rx.recv();
    EXPECT_EQ(error_of([&] { plain.array(); }).status(), NW_INVALID_DATA);
    EXPECT_EQ(error_of([&] { ends.tx.loan_array<float>({SIZE_MAX, 2}); }).status(), NW_TOO_LARGE);
    EXPECT_EQ(error_of([&] { ends.tx.loan_array<float>(nearwire::Shape(65, 1)); }).status(),
              NW_INVALID_ARGUMENT);
    EXPECT_EQ(nearwire::dtype_of<bool>() + nearwire::dtype_of<std::complex<float>>(), "|b1<c8");
}

TEST(Topic, ASlowSubscriberGetsTheLatestAndItsCountOfMisses) {
    nearwire::Publisher publisher(address());
    EXPECT_THROW(publisher.wait_for_subscribers(1, 1ms), nearwire::TimedOut);
    nearwire::Subscriber subscriber(address() + "?depth=1");
    EXPECT_EQ(publisher.subscribers(), 1U);
    publisher.send("old");
    auto frame = publisher.loan(1 << 20);
    std::fill(frame.begin(), frame.end(), 7);
    publisher.send_loan_tagged(2, std::move(frame));
    publisher.flush();

    EXPECT_TRUE(is_readable(subscriber.descriptor(), 10'000));
    const auto message = subscriber.recv();
    EXPECT_EQ(subscriber.missed(), 1U);
    publisher.close();
    subscriber.close();
    EXPECT_EQ(message.missed(), 1U);
    EXPECT_EQ(message.tag(), 2);
    EXPECT_EQ(std::count(message.begin(), message.end(), 7), 1 << 20);
}

TEST(Service, EachCallGetsItsOwnAnswer) {
    nearwire::Server server(address());
    nearwire::Client client(address());
    const auto replied = client.start("one");
    const auto rejected = client.start("two");
    const auto dropped = client.start_loan(client.loan(0));
    client.cancel(client.start("four"));
    EXPECT_FALSE(client.try_wait_any());

    auto first = server.recv();
    server.recv().reject("no");
    EXPECT_TRUE(is_readable(client.descriptor(), 10'000));
    EXPECT_EQ(client.wait_any(), rejected);
    EXPECT_EQ(error_of([&] { client.wait(rejected); }).reason(), "no");
    server.recv();
    EXPECT_EQ(error_of([&] { client.wait(dropped); }).status(), NW_UNANSWERED);
    server.recv().reply("unwanted");
    EXPECT_THROW(client.wait(replied, 1ms), nearwire::TimedOut);
    first.reply(first);
    EXPECT_EQ(client.wait(replied).str(), "one");
    EXPECT_FALSE(client.wait_any());
}

TEST(Service, LoansGoBothWays) {
    nearwire::Server server(address());
    std::thread serving([&] {
        auto request = server.recv();
        auto sum = request.loan_array<int>({});
        *sum.items() = request.array().items<int>()[0] + request.array().items<int>()[1];
        request.reply_loan(std::move(sum));
    });
    nearwire::Client client(address());
    auto terms = client.loan_array<int>({2});
    std::fill_n(terms.items(), terms.count(), 21);
    const auto reply = client.call_loan(std::move(terms));
    serving.join();
    EXPECT_EQ(*reply.array().items<int>(), 42);
    EXPECT_THROW(client.call("nobody answers", 1ms), nearwire::TimedOut);
}

}  // namespace
