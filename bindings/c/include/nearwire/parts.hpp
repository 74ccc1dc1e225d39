// The parts of a received message.
#ifndef NEARWIRE_PARTS_HPP
#define NEARWIRE_PARTS_HPP

#include <string_view>
#include <vector>

#include "bytes.hpp"
#include "handle.hpp"

namespace nearwire {

// One part of a message or a request, which must outlive it. It is aligned to 64 bytes.
class Part {
public:
    explicit Part(nw_bytes bytes) noexcept : bytes_(bytes) {}

    const std::uint8_t* data() const noexcept {
        return static_cast<const std::uint8_t*>(bytes_.data);
    }
    std::size_t size() const noexcept { return bytes_.size; }
    const std::uint8_t* begin() const noexcept { return data(); }
    const std::uint8_t* end() const noexcept { return data() + size(); }
    std::string_view str() const noexcept {
        return {static_cast<const char*>(bytes_.data), size()};
    }

private:
    nw_bytes bytes_;
};

namespace detail {

inline std::vector<Part> parts_of(Bytes message) {
    const Handle<nw_parts, nw_parts_free> found(
        result<nw_parts*>(nw_parts_read, message.data(), message.size()));
    const std::size_t count = nw_parts_count(found.get());
    std::vector<Part> parts;
    parts.reserve(count);
    for (std::size_t index = 0; index < count; ++index) {
        parts.emplace_back(nw_parts_get(found.get(), index));
    }
    return parts;
}

}  // namespace detail

}  // namespace nearwire

#endif
