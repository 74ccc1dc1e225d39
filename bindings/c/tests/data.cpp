// Parts, named arrays, structs, and where a message came from.

#include <gtest/gtest.h>

#include <nearwire.hpp>

using namespace std::chrono_literals;
namespace typed = nearwire::typed;

namespace {

static_assert(!std::is_constructible_v<nearwire::Arrays, nearwire::Message>);
static_assert(std::is_same_v<decltype(nearwire::Message().subject()), std::optional<std::string>>);

struct Pose {
    std::uint64_t frame;
    float position[2];
};

static_assert(std::is_same_v<decltype(*std::declval<typed::Received<Pose>>()), Pose>);

constexpr const char* meta = R"({"frame": 7})";
constexpr std::uint8_t rgb[] = {1, 2, 3, 4, 5, 6};
constexpr float depth[] = {0.5F, 1.5F};

std::string address(const std::string& options = "") {
    return "shm://cpp-data-" + std::to_string(getpid()) + "-" +
           std::to_string(testing::UnitTest::GetInstance()->current_test_info()->line()) + options;
}

// The text of the exception that a call must throw.
template <class Call>
std::string fails(nw_status status, Call call) {
    try {
        call();
    } catch (const nearwire::Error& error) {
        EXPECT_EQ(error.status(), status) << error.what();
        return error.what();
    }
    ADD_FAILURE() << "nothing was thrown, in place of the status " << status;
    return "";
}

bool has(const std::string& text, const char* words) {
    return text.find(words) != std::string::npos;
}

std::uintptr_t number_of(const void* place) { return reinterpret_cast<std::uintptr_t>(place); }

// Joins the parts of a message, each of which must be aligned and in place.
template <class Received>
std::string joined(const Received& message) {
    std::string text;
    for (const nearwire::Part& part : message.parts()) {
        const bool is_in_place = part.begin() >= message.begin() && part.end() <= message.end();
        EXPECT_TRUE(is_in_place && number_of(part.data()) % 64 == 0);
        text.append(part.str()).append("|");
    }
    return text;
}

template <class Received>
bool is_frame(const Received& message) {
    const nearwire::Arrays arrays = message.arrays();
    return arrays.meta() == meta && arrays["rgb"].shape() == nearwire::Shape{2, 3} &&
           arrays["rgb"].items<std::uint8_t>()[5] == 6 && arrays["depth"].items<float>()[1] == 1.5F;
}

std::vector<nearwire::ArrayToCopy> frame() { return {{"rgb", rgb, {2, 3}}, {"depth", depth, {2}}}; }

TEST(Parts, TheyArriveAlignedAndADamagedHeaderCostsOnlyItsMessage) {
    for (const char* scheme : {"shm", "unix", "file?capacity=64KiB"}) {
        auto ends = nearwire::channel(scheme);
        ends.tx.send_parts_tagged(7, {"head", "", std::string(3, 'x')}, 60s);
        const auto message = ends.rx.recv(60s);
        EXPECT_EQ(joined(message) + std::to_string(message.tag()), "head||xxx|7");

        std::string overlapping(message.str());
        overlapping[16] = 0;
        ends.tx.send_batch(
            {"plain", message.str().substr(0, 20), overlapping, message.str().substr(0, 129)});
        for (const char* cause : {"no parts", "is cut", "overlap", "claims more"}) {
            const auto damaged = ends.rx.recv(60s);
            EXPECT_PRED2(has, fails(NW_INVALID_DATA, [&] { damaged.parts(); }), cause);
        }
        ends.tx.send_parts(message.parts());
        EXPECT_EQ(joined(ends.rx.recv(60s)), "head||xxx|");
        ends.tx.send_parts({});
        EXPECT_EQ(joined(ends.rx.recv(60s)), "");
    }
}

TEST(Arrays, TheyAreFilledInPlaceAndFoundByName) {
    nearwire::Subscriber subscriber(address());
    nearwire::Publisher publisher(address());
    publisher.wait_for_subscribers(1, 60s);
    auto loan = publisher.loan_arrays(
        {nearwire::array_of<std::uint8_t>("rgb", {2, 3}), nearwire::array_of<float>("depth", {2}),
         nearwire::array_of<Pose>("pose", {}, "|V16")},
        meta);
    std::copy_n(rgb, loan.count("rgb"), loan.items<std::uint8_t>("rgb"));
    std::copy_n(depth, loan.count("depth"), loan.items<float>("depth"));
    *loan.items<Pose>("pose", "|V16") = {9, {}};
    fails(NW_NOT_FOUND, [&] { loan.count("other"); });
    fails(NW_INVALID_DATA, [&] { loan.items<std::int32_t>("depth"); });
    publisher.send_loan(std::move(loan));

    const auto message = subscriber.recv(60s);
    const auto arrays = message.arrays();
    EXPECT_TRUE(is_frame(message) && arrays.find("rgb") && !arrays.find("other"));
    EXPECT_EQ(arrays["pose"].items<Pose>("|V16")->frame, 9U);
    EXPECT_PRED2(has, fails(NW_NOT_FOUND, [&] { arrays["other"]; }), "no array \"other\"");
    std::string listed;
    for (const auto& [name, array] : arrays.list()) {
        listed.append(name).append(array.dtype()).append("*" + std::to_string(array.count()) + " ");
    }
    EXPECT_EQ(listed, "rgb|u1*6 depth<f4*2 pose|V16*1 ");

    publisher.send_parts({"a", "b"});
    EXPECT_EQ(joined(subscriber.recv(60s)), "a|b|");
}

TEST(Arrays, BadOnesAreNotSentAndDamagedOnesCostOnlyTheirMessage) {
    auto ends = nearwire::channel();
    const float* const none = nullptr;
    fails(NW_INVALID_DATA, [&] { ends.tx.send_arrays(frame(), "{frame: 7}"); });
    fails(NW_INVALID_DATA, [&] { ends.tx.send_arrays({{"a", rgb, {1}}, {"a", rgb, {1}}}); });
    fails(NW_INVALID_ARGUMENT, [&] { ends.tx.send_arrays({{"a", none, {1}}}); });
    fails(NW_INVALID_ARGUMENT, [&] { ends.tx.send_arrays({{"a", rgb, nearwire::Shape(65, 1)}}); });
    fails(NW_TOO_LARGE, [&] { ends.tx.send_arrays({{"a", rgb, {SIZE_MAX, 2}}}); });
    EXPECT_FALSE(ends.rx.try_recv());

    ends.tx.send_arrays({{"empty", none, {0, 3}}});
    const auto message = ends.rx.recv(60s);
    EXPECT_TRUE(!message.arrays().meta() && message.arrays()["empty"].count() == 0);
    std::string wrong_shape(message.str());
    wrong_shape[wrong_shape.find("NWAR") + 16] = 1;
    ends.tx.send_batch({"plain", message.str().substr(0, message.size() - 1), wrong_shape});
    ends.tx.send_parts({"a", "b"});
    ends.tx.send_arrays(frame(), meta, 60s);
    for (int count = 0; count < 4; ++count) {
        const auto damaged = ends.rx.recv(60s);
        fails(NW_INVALID_DATA, [&] { damaged.arrays(); });
    }
    EXPECT_TRUE(is_frame(ends.rx.recv(60s)));
}

TEST(Service, PartsAndArraysGoBothWaysAndARequestNamesItsProcess) {
    const std::string name = address("?connect_timeout=60s");
    nearwire::Subprocess child([&](std::istream&, std::ostream&) {
        nearwire::Client client(name);
        const bool is_right = is_frame(client.call_parts({"a", "b"}, 60s)) &&
                              joined(client.call_arrays(frame(), meta, 60s)) == "c|" &&
                              client.call_loan(client.loan_arrays({}, "[1]", 60s)).str() == "[1]";
        return is_right ? 0 : 1;
    });
    nearwire::Server server(name);
    auto first = server.recv(60s);
    EXPECT_EQ(joined(first), "a|b|");
    EXPECT_EQ(first.sender().value_or(nearwire::Peer{}).pid, child.pid());
    first.reply_arrays(frame(), meta);
    const auto second = server.recv(60s);
    EXPECT_TRUE(is_frame(second) && second.sender() == first.sender() && second.is_trusted());
    EXPECT_EQ(second.sequence(), 1U);
    second.reply_parts({"c"});
    const auto third = server.recv(60s);
    third.reply(third.arrays().meta().value_or("none"));
    EXPECT_EQ(child.wait(), 0);
}

TEST(Origin, SendersAreToldApartAndWhatIsUnknownIsEmpty) {
    nearwire::Receiver rx(address());
    nearwire::Sender plain(address());
    nearwire::Sender stamping(address("?stamp"));
    plain.send("0");
    const auto first = rx.recv(60s);
    EXPECT_EQ(first.sender().value_or(nearwire::Peer{}).pid, getpid());
    EXPECT_TRUE(first.sequence() == 0U && first.is_trusted() && !first.time() && !first.subject());

    const auto before = std::chrono::system_clock::now();
    stamping.send("0");
    const auto stamped = rx.recv(60s);
    EXPECT_TRUE(stamped.sender() && stamped.sender() != first.sender());
    EXPECT_TRUE(stamped.time() >= before && stamped.time() <= std::chrono::system_clock::now());
    plain.send("1");
    const auto second = rx.recv(60s);
    EXPECT_TRUE(second.sender() == first.sender() && second.sequence() == 1U);

    nearwire::Receiver remote("udp://127.0.0.1:0");
    nearwire::Sender(remote.address()).send("0");
    const auto unknown = remote.recv(60s);
    EXPECT_FALSE(unknown.sender() || unknown.sequence() || unknown.is_trusted());
    nearwire::Sender(remote.address() + "?stamp").send("0");
    const auto peer = remote.recv(60s).sender();
    EXPECT_TRUE(peer && !peer->pid);
}

TEST(Typed, AStructIsReadInPlaceAndAnotherSizeCostsOnlyItsMessage) {
    typed::Receiver<Pose> rx(address("?schema=Pose"));
    typed::Sender<Pose> tx(address("?schema=Pose"));
    EXPECT_EQ(nearwire::Address::parse(rx.untyped().address()).schema, "Pose");
    EXPECT_FALSE(nearwire::Address::parse(address()).schema || rx.try_recv());
    fails(NW_INCOMPATIBLE, [] { typed::Sender<Pose>(address("?schema=Twist")).close(); });

    tx.untyped().send("odd");
    EXPECT_PRED2(has, fails(NW_INVALID_DATA, [&] { rx.recv(60s); }), "16 bytes, and the message 3");
    tx.untyped().send_loan(tx.untyped().loan_array<Pose>({0}, "|V16"));
    const std::uint64_t halves[2] = {};
    tx.untyped().send_array(halves, {2});
    fails(NW_INVALID_DATA, [&] { (void)rx.try_recv(60s); });
    fails(NW_INVALID_DATA, [&] { rx.recv(60s); });

    EXPECT_TRUE(tx.try_send({7, {0.5F, 1.5F}}));
    const auto pose = rx.recv(60s);
    EXPECT_TRUE(pose->frame == 7 && pose->position[1] == 1.5F);
    EXPECT_EQ(number_of(&*pose), number_of(pose.message().data()));
    auto record = tx.untyped().loan_array<Pose>({}, "|V16");
    *record.items() = {8, {}};
    tx.untyped().send_loan(std::move(record));
    EXPECT_EQ((*rx.recv(60s)).frame, 8U);
    tx.close();
    EXPECT_THROW(rx.recv(60s), nearwire::Closed);
}

TEST(Typed, ALargeStructIsFilledInALoan) {
    using Image = std::array<std::uint8_t, 1U << 20U>;
    typed::Subscriber<Image> subscriber(address());
    typed::Publisher<Image> publisher(address());
    publisher.untyped().wait_for_subscribers(1, 60s);
    EXPECT_THROW(publisher.send_with([](Image&) { throw std::range_error("no image"); }),
                 std::range_error);
    publisher.send_with([](Image& image) { image.fill(7); }, 60s);
    EXPECT_EQ(subscriber.recv(60s)->back(), 7);
    EXPECT_FALSE(subscriber.try_recv());
}

TEST(Typed, AMessageThatIsNotAlignedIsCopied) {
    struct alignas(4096) Page {
        std::uint8_t bytes[4096];
    };
    auto ends = nearwire::channel("unix");
    typed::Receiver<Page> rx(std::move(ends.rx));
    // An array's header puts its items off the start of a page, wherever the plain message lies.
    auto record = ends.tx.loan_array<Page>({}, "|V4096");
    std::fill(record.end() - sizeof(Page), record.end(), 7);
    ends.tx.send_loan(std::move(record));
    ends.tx.send(std::string(sizeof(Page), 7));
    for (int count = 0; count < 2; ++count) {
        const auto page = rx.recv(60s);
        EXPECT_TRUE(number_of(&*page) % alignof(Page) == 0 && page->bytes[4095] == 7);
    }
}

TEST(Typed, AJobOfAnotherSizeStaysInItsQueue) {
    auto ends = nearwire::channel("file?capacity=4KiB");
    typed::Receiver<Pose> rx(std::move(ends.rx));
    ends.tx.send("odd");
    fails(NW_INVALID_DATA, [&] { rx.recv(60s); });
    const auto job = rx.untyped().recv(60s);
    EXPECT_TRUE(job.str() == "odd" && job.deliveries() == 2);
}

TEST(Typed, AServerRejectsARequestOfAnotherSizeAndGoesOn) {
    const std::string name = address("?connect_timeout=60s");
    nearwire::Subprocess child([&](std::istream&, std::ostream& out) {
        typed::Client<Pose, std::uint64_t> client(name);
        for (int round = 0; round < 2; ++round) {
            out << has(fails(NW_REJECTED, [&] { client.untyped().call("odd", 60s); }), "16 bytes");
            out << *client.call({7, {}}, 60s);
        }
        out << has(fails(NW_INVALID_DATA, [&] { client.call({}, 60s); }), "8 bytes");
    });
    typed::Server<Pose, std::uint64_t> server(name);
    const auto first = server.recv(60s);
    first.reply(first->frame + 1);
    if (const auto second = server.try_recv(60s)) {
        second->reply((*second)->frame + 2);
    }
    server.recv(60s).message().reply("odd");
    std::string seen;
    child.in() >> seen;
    EXPECT_EQ(seen, "18191");
    EXPECT_EQ(child.wait(), 0);
    EXPECT_FALSE(server.try_recv());
}

}  // namespace
