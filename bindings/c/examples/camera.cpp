// Publishes 1080p frames, each with a depth image and metadata, which
// bindings/python/examples/viewer.py takes as NumPy arrays. Ctrl-C ends it after a whole frame.
//
//     camera [ADDRESS] [FRAMES]

#include <csignal>
#include <iostream>
#include <nearwire.hpp>

namespace {

volatile std::sig_atomic_t is_stopping = 0;

// A second Ctrl-C kills the camera, in case a subscriber keeps a send waiting.
extern "C" void stop(int signal) {
    is_stopping = 1;
    (void)std::signal(signal, SIG_DFL);
}

void publish(nearwire::Publisher& camera, int number) {
    const std::string meta = R"({"camera": "front", "frame": )" + std::to_string(number) + "}";
    auto frame = camera.loan_arrays({nearwire::array_of<std::uint8_t>("rgb", {1080, 1920, 3}),
                                     nearwire::array_of<float>("depth", {480, 640})},
                                    meta);
    // The pixels are written once, where every subscriber will read them.
    const auto brightness = static_cast<std::uint8_t>(number);
    std::fill_n(frame.items<std::uint8_t>("rgb"), frame.count("rgb"), brightness);
    std::fill_n(frame.items<float>("depth"), frame.count("depth"), 1.5F);
    camera.send_loan(std::move(frame));
}

}  // namespace

int main(int argc, char** argv) {
    try {
        const int frames = argc > 2 ? std::stoi(argv[2]) : 100;
        nearwire::Publisher camera(argc > 1 ? argv[1] : "shm://camera");
        camera.wait_for_subscribers(1);
        // A signal does not end that wait, so until here Ctrl-C keeps its usual effect.
        (void)std::signal(SIGINT, stop);
        for (int number = 0; number < frames && is_stopping == 0; ++number) {
            publish(camera, number);
        }
        camera.close();
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
