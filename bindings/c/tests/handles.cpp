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
              nearwire::Request, nearwire::Loan, nearwire::Subprocess, nearwire::WaitSet>);

static_assert(nearwire::Timeout(1.5s).nanoseconds() == 1'500'000'000);
static_assert(nearwire::Timeout(-1s).nanoseconds() == 0);
static_assert(nearwire::Timeout(std::chrono::hours::max()).nanoseconds() == NW_FOREVER);

static_assert(!std::is_convertible_v<char (&)[8], nearwire::Bytes>);
static_assert(!std::is_convertible_v<std::vector<std::string_view>, nearwire::Bytes>);
static_assert(std::is_convertible_v<std::string&, nearwire::Buffer>);
static_assert(!std::is_convertible_v<const std::string&, nearwire::Buffer>);
static_assert(!std::is_convertible_v<std::string, nearwire::Buffer>);
static_assert(!std::is_convertible_v<const char (&)[8], nearwire::Buffer>);
static_assert(!std::is_convertible_v<std::vector<std::string>&, nearwire::Buffer>);
static_assert(!std::is_constructible_v<nearwire::Array, nearwire::Message>);
static_assert(!std::is_convertible_v<nearwire::Sender&, nearwire::Waitable>);
static_assert(!std::is_convertible_v<nearwire::Receiver, nearwire::Waitable>);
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

TEST(Channel, ABufferGetsAnotherProcesssMessagesAndAShortOneLosesNone) {
    constexpr std::uint32_t count = 1U << 16U;
    constexpr std::uint32_t rounds = 8;
    const std::string name = address();
    nearwire::Receiver rx(name);
    std::vector<std::uint32_t> items(count);
    EXPECT_FALSE(rx.try_recv_into(items));
    EXPECT_THROW(rx.recv_into(items, 1ms), nearwire::TimedOut);

    nearwire::Subprocess child([&](std::istream&, std::ostream&) {
        nearwire::Sender tx(name);
        for (std::uint32_t round = 0; round < rounds; ++round) {
            tx.send(std::vector(count, round));
            tx.drain();
        }
    });
    EXPECT_EQ(error_of([&] { rx.recv_into({items.data(), 3}, 60s); }).status(), NW_TOO_LARGE);
    for (std::uint32_t round = 0; round < rounds; ++round) {
        EXPECT_EQ(rx.try_recv_into(items, 60s), count * sizeof(items[0]));
        EXPECT_TRUE(items == std::vector(count, round));
    }
    EXPECT_THROW(rx.recv_into(items, 60s), nearwire::Closed);
    EXPECT_EQ(child.wait(), 0);
}

TEST(Channel, ABatchIsWholeWhetherOrNotItsListFitsOnTheStack) {
    auto [tx, rx] = nearwire::channel();
    std::vector<std::string> batch(255, "early");
    for (const char* last : {"fits", "does not"}) {
        batch.emplace_back(last);
        tx.send_batch(batch);
        for (const std::string& message : batch) {
            EXPECT_EQ(rx.recv(60s).str(), message);
        }
    }
}

TEST(Channel, EverySchemeCarriesMessagesLoansArraysAndBatches) {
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
        tx.send_batch({"one", std::string("two")});
        tx.send_batch(std::vector<std::string>{"three"});

        EXPECT_EQ(rx.recv(10s).str(), "hello");
        EXPECT_EQ(rx.recv(10s).size(), 6U);
        EXPECT_EQ(rx.recv(10s).str(), "xx");
        const auto message = rx.recv(10s);
        EXPECT_EQ(message.array().shape(), (nearwire::Shape{2, 3}));
        EXPECT_EQ(message.array().items<double>()[5], 6);
        for (const char* text : {"one", "two", "three"}) {
            EXPECT_EQ(rx.recv(10s).str(), text);
        }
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
    EXPECT_FALSE(ends.tx.try_send_tagged(1, "a"));
    EXPECT_THROW(ends.tx.send_with_fds("a", {STDERR_FILENO}, 1ms), nearwire::TimedOut);
    EXPECT_THROW(ends.tx.drain(1ms), nearwire::TimedOut);
    ends.tx.close();
    EXPECT_EQ(error_of([&] { ends.tx.send("a"); }).status(), NW_INVALID_ARGUMENT);
    for (; sent > 0; --sent) {
        ASSERT_EQ(ends.rx.recv().str(), "a");
    }
    EXPECT_THROW(ends.rx.recv(), nearwire::Closed);
}

TEST(Channel, ABatchThatRunsOutOfTimeSaysHowManyWent) {
    for (const char* scheme : {"shm?capacity=4KiB", "pipe", "mq"}) {
        SCOPED_TRACE(scheme);
        auto ends = nearwire::channel(scheme);
        const std::vector<std::string> batch(5000, std::string(28, 'x'));
        const std::size_t sent = ends.tx.try_send_batch(batch, 1ms);
        EXPECT_TRUE(sent > 0 && sent < batch.size());
        EXPECT_EQ(ends.tx.try_send_batch({batch[0]}), 0U);
        std::size_t received = 0;
        while (ends.rx.try_recv()) {
            ++received;
        }
        EXPECT_EQ(received, sent);
    }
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

    accepted.tx.send_with_fds_tagged(6, "and back", {STDERR_FILENO});
    auto returned = rx.recv();
    EXPECT_EQ(returned.tag(), 6);
    EXPECT_EQ(close(returned.take_fds().at(0)), 0);

    EXPECT_TRUE(accepted.tx.try_send_tagged(7, "back"));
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

TEST(Service, ArraysAreCopiedBothWays) {
    nearwire::Server server(address());
    std::thread serving([&] {
        auto request = server.recv();
        request.reply_array(request.array().items<int>() + 1, {1});
    });
    nearwire::Client client(address());
    const std::array<int, 2> numbers{1, 2};
    const auto reply = client.call_array(numbers.data(), {2});
    serving.join();
    EXPECT_EQ(*reply.array().items<int>(), 2);
    EXPECT_THROW(client.call_array(numbers.data(), {2}, 1ms), nearwire::TimedOut);
}

TEST(Service, TheTryFormsGiveNothingInPlaceOfWaiting) {
    nearwire::Server server(address());
    nearwire::Client client(address());
    const auto first = client.try_start("first").value_or(nearwire::Call{});
    const auto second = client.start("second");
    while (client.try_start("until the server has too many")) {
    }
    EXPECT_FALSE(client.try_wait(first));
    server.recv().reply("answer");
    EXPECT_EQ(client.try_wait(first, 60s).value_or(nearwire::Message()).str(), "answer");

    const auto request = server.recv();
    request.dismiss();
    EXPECT_EQ(error_of([&] { return client.try_wait(second, 60s); }).status(), NW_UNANSWERED);
    EXPECT_EQ(request.str(), "second");
}

TEST(Ends, EachKnowsItsAddressAndItsPeersAndIsListedAmongTheNames) {
    const std::string prefix = address() + "-";
    nearwire::Receiver rx(prefix + "a");
    nearwire::Sender tx(prefix + "a");
    nearwire::Server server(prefix + "b");
    nearwire::Client client(prefix + "b");
    nearwire::Subscriber subscriber(prefix + "c");
    nearwire::Publisher publisher(prefix + "c");
    tx.send_batch({"taken", "waits", "waits too"});
    publisher.send_batch({"one", "two"});
    client.start("call");
    EXPECT_EQ(rx.recv().str(), "taken");
    EXPECT_TRUE(rx.may_be_ready());
    EXPECT_EQ(subscriber.recv().str(), "one");
    EXPECT_EQ(subscriber.recv().str(), "two");
    server.recv();

    EXPECT_EQ(tx.address(), prefix + "a");
    EXPECT_EQ(server.address(), prefix + "b");
    EXPECT_EQ(client.address(), prefix + "b");
    EXPECT_EQ(publisher.address(), prefix + "c");
    EXPECT_EQ(subscriber.address(), prefix + "c");
    EXPECT_EQ(rx.senders(), 1U);
    EXPECT_EQ(server.clients(), 1U);
    EXPECT_EQ(subscriber.publishers(), 1U);

    std::vector<nearwire::Status> ours;
    std::vector<nearwire::Kind> kinds;
    for (const auto& status : nearwire::names()) {
        if (("shm://" + status.name).rfind(prefix, 0) == 0) {
            ours.push_back(status);
            kinds.push_back(status.kind);
        }
    }
    using Kind = nearwire::Kind;
    ASSERT_EQ(kinds, (std::vector{Kind::channel, Kind::server, Kind::publisher, Kind::subscriber}));
    EXPECT_EQ(ours[0].pid, getpid());
    EXPECT_EQ(ours[0].peers, 1U);
    EXPECT_EQ(ours[2].messages, 2U);
    EXPECT_EQ(ours[2].drops, 0U);
    EXPECT_GE(ours[0].backlog, 2U);

    tx.close();
    EXPECT_EQ(tx.address(), "");
}

TEST(Capabilities, TheyAreThoseOfAnAddressesScheme) {
    const auto mq = nearwire::capabilities("mq:///jobs?depth=4");
    EXPECT_EQ(mq.name, "mq");
    EXPECT_EQ(mq.max_message, 8192U);
    EXPECT_EQ(std::count(mq.options.begin(), mq.options.end(), "depth"), 1);
    EXPECT_TRUE(mq.priorities && !mq.descriptors && !mq.tells_death);
    const auto udp = nearwire::capabilities("udp");
    EXPECT_TRUE(udp.options.empty() && udp.network && !udp.reliable);
    EXPECT_EQ(error_of([] { nearwire::capabilities("smh"); }).status(), NW_INVALID_ADDRESS);
    EXPECT_STREQ(nearwire::version(), nw_version());
}

TEST(Capabilities, EverySchemeThatIsListedHasThem) {
    const auto all = nearwire::schemes();
    EXPECT_EQ(all.at(0), "shm");
    for (const auto& scheme : all) {
        EXPECT_EQ(nearwire::capabilities(scheme).name, scheme);
    }
}

TEST(Address, ItsPartsAreGivenAndItsCredentialsHidden) {
    const auto local = nearwire::Address::parse("unix:///a%20b?senders=3&max_message=1KiB");
    EXPECT_EQ(local.scheme + " " + local.name + " " + local.path, "unix /a%20b /a b");
    EXPECT_EQ(local.expected_senders, 3U);
    EXPECT_EQ(local.message_limit, 1024U);
    const auto remote = nearwire::Address::parse("nats://me:secret@127.0.0.1/jobs");
    EXPECT_EQ(remote.redacted.find("secret"), std::string::npos);
    EXPECT_NE(remote.redacted.find("127.0.0.1/jobs"), std::string::npos);
    EXPECT_FALSE(remote.expected_senders);
    EXPECT_EQ(error_of([] { nearwire::Address::parse("shm://a?b"); }).status(), NW_INVALID_ADDRESS);
}

TEST(WaitSet, ItWakesForEachKindOfSource) {
    auto ends = nearwire::channel("unix");
    nearwire::Subscriber subscriber(address() + "-topic");
    nearwire::Publisher publisher(address() + "-topic");
    nearwire::Server server(address() + "-service");
    nearwire::Client client(address() + "-service");
    auto listener = nearwire::listen(address());
    std::array<int, 2> idle{};
    std::array<int, 2> busy{};
    ASSERT_EQ(pipe(idle.data()), 0);
    ASSERT_EQ(pipe(busy.data()), 0);

    nearwire::WaitSet set;
    const std::vector<nearwire::Waitable> all{idle[0], ends.rx,  subscriber, server,
                                              client,  listener, busy[0]};
    EXPECT_FALSE(set.try_wait(all));
    EXPECT_THROW(set.wait(all, 1ms), nearwire::TimedOut);

    ends.tx.send("message");
    ASSERT_EQ(set.wait(all, 60s), 1U);
    EXPECT_EQ(ends.rx.recv(nearwire::at_once).str(), "message");
    publisher.send("news");
    ASSERT_EQ(set.wait(all, 60s), 2U);
    EXPECT_EQ(subscriber.recv(nearwire::at_once).str(), "news");
    const auto call = client.start("question");
    ASSERT_EQ(set.wait(all, 60s), 3U);
    server.recv(nearwire::at_once).reply("answer");
    ASSERT_EQ(set.wait(all, 60s), 4U);
    EXPECT_EQ(client.wait(call, nearwire::at_once).str(), "answer");
    const auto connection = nearwire::connect(address());
    ASSERT_EQ(set.wait(all, 60s), 5U);
    EXPECT_TRUE(listener.try_accept());
    ASSERT_EQ(write(busy[1], "x", 1), 1);
    EXPECT_EQ(set.try_wait(all), 6U);

    listener.close();
    EXPECT_EQ(error_of([&] { set.wait(all); }).status(), NW_INVALID_ARGUMENT);
    for (const int fd : {idle[0], idle[1], busy[0], busy[1]}) {
        close(fd);
    }
}

TEST(WaitSet, BusySourcesTakeTurns) {
    std::vector<nearwire::Receiver> receivers;
    for (int count = 0; count < 2; ++count) {
        auto ends = nearwire::channel();
        ends.tx.send_batch({"a", "b"});
        receivers.push_back(std::move(ends.rx));
    }
    nearwire::WaitSet set;
    for (const std::size_t expected : {0U, 1U, 0U, 1U}) {
        ASSERT_EQ(set.wait(receivers), expected);
        receivers[expected].recv();
    }
}

TEST(WaitSet, ASignalDoesNotEndAWait) {
    auto ends = nearwire::channel();
    struct sigaction action{};
    struct sigaction before{};
    action.sa_handler = [](int) {};
    ASSERT_EQ(sigaction(SIGUSR1, &action, &before), 0);
    std::thread signalling([&, waiter = pthread_self()] {
        for (int count = 0; count < 20; ++count) {
            std::this_thread::sleep_for(1ms);
            pthread_kill(waiter, SIGUSR1);
        }
        ends.tx.send("at last");
    });
    EXPECT_NO_THROW(nearwire::WaitSet().wait({ends.rx}, 60s));
    EXPECT_TRUE(ends.rx.try_recv());
    signalling.join();
    sigaction(SIGUSR1, &before, nullptr);
}

TEST(WaitSet, AForkedChildFindsAnInheritedEndReadyAndTakesNothingFromIt) {
    auto ends = nearwire::channel();
    nearwire::WaitSet set;
    ends.tx.send("for the parent");
    nearwire::Subprocess child([&](std::istream&, std::ostream&) {
        set.wait({ends.rx});
        const bool is_refused = error_of([&] { ends.rx.recv(); }).status() == NW_FORKED &&
                                error_of([&] { ends.tx.send_batch({"a"}); }).status() == NW_FORKED;
        return is_refused ? 0 : 1;
    });
    EXPECT_EQ(child.wait(60s), 0);
    EXPECT_EQ(ends.rx.recv(60s).str(), "for the parent");
    EXPECT_FALSE(ends.rx.try_recv());
}

}  // namespace
