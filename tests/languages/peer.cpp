// The C++ peer. test_languages.py says what each role does.

#include <nearwire.hpp>
#include <numeric>

namespace {

constexpr std::uint8_t descriptor_tag = 7;
constexpr std::uint8_t array_tag = 100;

void expect(bool holds) {
    if (!holds) {
        throw std::runtime_error("a wrong answer");
    }
}

template <class Bytes>
std::vector<std::uint8_t> reversed(const Bytes& bytes) {
    return {std::make_reverse_iterator(bytes.end()), std::make_reverse_iterator(bytes.begin())};
}

void answer(nearwire::Ends ends) {
    try {
        for (;;) {
            const auto message = ends.rx.recv();
            if (message.tag() != array_tag) {
                ends.tx.send_tagged(static_cast<std::uint8_t>(message.tag() + 1),
                                    reversed(message));
                continue;
            }
            auto doubled = ends.tx.loan_array<std::uint16_t>(message.array().shape());
            const auto* items = message.array().items<std::uint16_t>();
            std::transform(items, items + doubled.count(), items, doubled.items(),
                           std::plus<std::uint16_t>());
            ends.tx.send_loan_tagged(array_tag, std::move(doubled));
        }
    } catch (const nearwire::Closed&) {
    }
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
    std::cout << "ok\n";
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
