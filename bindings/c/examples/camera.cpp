// Publishes 1080p frames, which bindings/python/examples/viewer.py takes as NumPy arrays.
//
//     camera [ADDRESS] [FRAMES]

#include <nearwire.hpp>

int main(int argc, char** argv) {
    try {
        nearwire::Publisher camera(argc > 1 ? argv[1] : "shm://camera");
        const int frames = argc > 2 ? std::stoi(argv[2]) : 100;
        camera.wait_for_subscribers(1);
        for (int number = 0; number < frames; ++number) {
            // The pixels are written once, where every subscriber will read them.
            auto frame = camera.loan_array<std::uint8_t>({1080, 1920, 3});
            std::fill_n(frame.items(), frame.count(), static_cast<std::uint8_t>(number));
            camera.send_loan(std::move(frame));
        }
    } catch (const std::exception& error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
