// One round of round trips from C++, as ../src/subjects/round_trips.rs does it from Rust. Both
// sides copy every payload in and out, and check its number.
//
//     round_trips SIZE MILLISECONDS LEADER_CPU FOLLOWER_CPU

#include <sched.h>

#include <nearwire.hpp>

namespace {

using Clock = std::chrono::steady_clock;

alignas(4096) std::array<std::uint8_t, 4096> payload;

void pin(const char* cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(std::stoul(cpu), &set);
    if (sched_setaffinity(0, sizeof set, &set) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot pin");
    }
}

[[gnu::always_inline]] inline void receive(nearwire::Receiver& rx, std::size_t size,
                                           std::uint32_t number) {
    const auto message = rx.recv();
    if (message.size() != size) {
        throw std::runtime_error("a message of another size arrived");
    }
    std::memcpy(payload.data(), message.data(), size);
    if (std::memcmp(payload.data(), &number, sizeof number) != 0) {
        throw std::runtime_error("the wrong message arrived");
    }
}

void follow(std::size_t size) {
    auto [tx, rx] = nearwire::parent();
    try {
        for (std::uint32_t number = 0;; ++number) {
            receive(rx, size, number);
            tx.send({payload.data(), size});
        }
    } catch (const nearwire::Closed&) {
    }
}

// Gives the nanoseconds of one round trip.
double lead(nearwire::Spawned& child, std::size_t size, Clock::duration length,
            std::uint32_t& number) {
    const auto start = Clock::now();
    const std::uint32_t first = number;
    do {
        for (int batch = 0; batch < 1000; ++batch, ++number) {
            std::memcpy(payload.data(), &number, sizeof number);
            child.tx.send({payload.data(), size});
            receive(child.rx, size, number);
        }
    } while (Clock::now() - start < length);
    return std::chrono::duration<double, std::nano>(Clock::now() - start).count() /
           (number - first);
}

}  // namespace

int main(int argc, char** argv) {
    try {
        const std::size_t size = std::min(std::stoul(argv[1]), payload.size());
        if (argc == 3) {
            pin(argv[2]);
            follow(size);
            return 0;
        }
        pin(argv[3]);
        auto child = nearwire::spawn({argv[0], argv[1], argv[4]});
        const std::chrono::microseconds length = std::chrono::milliseconds(std::stol(argv[2]));
        std::uint32_t number = 0;
        lead(child, size, {}, number);
        lead(child, size, length / 4, number);
        const double ns = lead(child, size, length, number);
        std::cout << R"({"Done":{"figures":{"ns":)" << ns << R"(},"latency":{}}})";
        child.tx.close();
        waitpid(child.pid, nullptr, 0);
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
