// The C++ peer. test_languages.py says what each role does.

#include <nearwire.hpp>
#include <numeric>

namespace {

constexpr std::uint8_t descriptor_tag = 7;
constexpr std::uint8_t array_tag = 100;
constexpr std::uint8_t parts_tag = 101;
constexpr std::uint8_t arrays_tag = 102;

struct Pose {
    std::uint64_t frame;
    float position[2];
};

void expect(bool holds) {
    if (!holds) {
        throw std::runtime_error("a wrong answer");
    }
}

template <class Bytes>
std::vector<std::uint8_t> reversed(const Bytes& bytes) {
    return {std::make_reverse_iterator(bytes.end()), std::make_reverse_iterator(bytes.begin())};
}

void answer_array(nearwire::Sender& tx, const nearwire::Array& array) {
    auto doubled = tx.loan_array<std::uint16_t>(array.shape());
    const auto* items = array.items<std::uint16_t>();
    std::transform(items, items + doubled.count(), items, doubled.items(),
                   std::plus<std::uint16_t>());
    tx.send_loan_tagged(array_tag, std::move(doubled));
}

void answer_arrays(nearwire::Sender& tx, const nearwire::Arrays& arrays) {
    const auto rgb = arrays["rgb"];
    const auto depth = arrays["depth"];
    tx.send_arrays({{"depth", depth.items<float>(), depth.shape()},
                    {"rgb", rgb.items<std::uint8_t>(), rgb.shape()}},
                   std::string(arrays.meta().value_or("")));
}

void answer(nearwire::Ends ends) {
    try {
        for (;;) {
            const auto message = ends.rx.recv();
            if (message.tag() == array_tag) {
                answer_array(ends.tx, message.array());
            } else if (message.tag() == parts_tag) {
                auto parts = message.parts();
                std::reverse(parts.begin(), parts.end());
                ends.tx.send_parts(parts);
            } else if (message.tag() == arrays_tag) {
                answer_arrays(ends.tx, message.arrays());
            } else {
                ends.tx.send_tagged(static_cast<std::uint8_t>(message.tag() + 1),
                                    reversed(message));
            }
        }
    } catch (const nearwire::Closed&) {
    }
}

void ask_with_parts(nearwire::Ends& ends) {
    const std::string body(70'000, 7);
    ends.tx.send_parts_tagged(parts_tag, {"head", "", body});
    const auto reply = ends.rx.recv();
    const auto parts = reply.parts();
    expect(parts.size() == 3 && parts[0].str() == body && parts[1].size() == 0 &&
           parts[2].str() == "head");
}

void ask_with_arrays(nearwire::Ends& ends) {
    const std::string meta = R"({"frame":7})";
    auto loan = ends.tx.loan_arrays(
        {nearwire::array_of<std::uint8_t>("rgb", {1, 3}), nearwire::array_of<float>("depth", {2})},
        meta);
    std::iota(loan.items<std::uint8_t>("rgb"), loan.items<std::uint8_t>("rgb") + 3, 1);
    std::iota(loan.items<float>("depth"), loan.items<float>("depth") + 2, 0.5F);
    ends.tx.send_loan_tagged(arrays_tag, std::move(loan));
    const auto reply = ends.rx.recv();
    const auto arrays = reply.arrays();
    expect(arrays.meta() == meta && arrays.list().at(0).name == "depth");
    expect(arrays["rgb"].shape() == nearwire::Shape{1, 3} &&
           arrays["rgb"].items<std::uint8_t>()[2] == 3);
    expect(arrays["depth"].items<float>()[1] == 1.5F);
}

void ask(nearwire::Ends ends) {
    std::uint8_t tag = 0;
    for (const std::size_t size : {0U, 1U, 32U, 1000U, 70'000U, 3'000'000U}) {
        std::vector<std::uint8_t> bytes(size);
        std::generate(bytes.begin(), bytes.end(), [index = 0]() mutable { return index++ % 251; });
        ends.tx.send_tagged(tag, bytes);
        const auto reply = ends.rx.recv();
        expect(reply.tag() == ++tag && reversed(reply) == bytes);
    }
    auto array = ends.tx.loan_array<std::uint16_t>({2, 3});
    std::iota(array.items(), array.items() + array.count(), 1000);
    ends.tx.send_loan_tagged(array_tag, std::move(array));
    const auto reply = ends.rx.recv();
    const auto* items = reply.array().items<std::uint16_t>();
    expect(reply.array().shape() == nearwire::Shape{2, 3} && items[0] == 2000 && items[5] == 2010);
    ask_with_parts(ends);
    ask_with_arrays(ends);
    std::cout << "ok\n";
}

void step(const std::string& from, const std::string& to) {
    nearwire::typed::Receiver<Pose> rx(from);
    nearwire::typed::Sender<Pose> tx(to);
    for (;;) {
        try {
            Pose pose = *rx.recv();
            ++pose.frame;
            tx.send(pose);
        } catch (const nearwire::Closed&) {
            return;
        } catch (const nearwire::Error& error) {
            expect(error.status() == NW_INVALID_DATA);
            std::cout << error.what() << '\n';
        }
    }
}

void give(nearwire::Sender tx) {
    tx.send_batch({"o", "k"});
    tx.send_with_fds_tagged(descriptor_tag, "\n", {STDOUT_FILENO});
}

void take(nearwire::Receiver rx) {
    std::string line = rx.recv().str();
    line += rx.recv().str();
    auto last = rx.recv();
    line += last.str();
    expect(last.tag() == descriptor_tag);
    expect(write(last.take_fds().at(0), line.data(), line.size()) > 0);
}

}  // namespace

int main(int argc, char** argv) {
    try {
        const std::string role = argv[1];
        const std::string address = argv[2];
        if (role == "answer") {
            answer(nearwire::parent());
        } else if (role == "listen") {
            answer(nearwire::listen(address).accept());
        } else if (role == "ask") {
            ask(nearwire::connect(address));
        } else if (role == "spawn") {
            auto [pid, tx, rx] = nearwire::spawn({argv + 3, argv + argc}, address);
            ask({std::move(tx), std::move(rx)});
            int status = 1;
            expect(waitpid(pid, &status, 0) == pid && status == 0);
        } else if (role == "give") {
            give(nearwire::Sender(address));
        } else if (role == "take") {
            take(nearwire::Receiver(address));
        } else if (role == "step") {
            step(address, argv[3]);
        } else if (role == "subject") {
            nearwire::Subscriber subscriber(address);
            std::cout << "ready\n" << std::flush;
            std::cout << subscriber.recv().subject().value_or("none") << '\n';
        } else if (role == "work") {
            nearwire::Server server(address);
            const auto request = server.recv();
            request.reply(reversed(request));
        } else {
            std::cout << nearwire::Client(address).call("ko").str() << '\n';
        }
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
