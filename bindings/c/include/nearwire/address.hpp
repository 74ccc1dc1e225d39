// The parts of an address.
#ifndef NEARWIRE_ADDRESS_HPP
#define NEARWIRE_ADDRESS_HPP

#include <optional>
#include <string>

#include "handle.hpp"

namespace nearwire {

// The parts of an address. nw_address explains each field.
struct Address {
    std::string scheme, name, path, redacted;
    std::optional<std::size_t> expected_senders;
    std::size_t message_limit = 0;
    std::optional<std::string> schema;

    // Checks an address, and throws if it is wrong. It opens nothing.
    static Address parse(const std::string& text) {
        detail::Handle<nw_address, nw_address_free> owner;
        detail::check(nw_address_parse(detail::c_str(text), owner.slot()));
        const nw_address& raw = *owner.get();
        Address address;
        address.scheme = raw.scheme;
        address.name = raw.name;
        address.path = raw.path;
        address.redacted = raw.redacted;
        if (raw.expected_senders != 0) {
            address.expected_senders = raw.expected_senders;
        }
        address.message_limit = raw.message_limit;
        if (raw.schema != nullptr) {
            address.schema = raw.schema;
        }
        return address;
    }
};

}  // namespace nearwire

#endif
