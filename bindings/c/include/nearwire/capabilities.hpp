// What each scheme can do.
#ifndef NEARWIRE_CAPABILITIES_HPP
#define NEARWIRE_CAPABILITIES_HPP

#include <string>
#include <vector>

#include "handle.hpp"

namespace nearwire {

// What a scheme can do with its default options. nw_capabilities explains each field.
struct Capabilities {
    std::string name;
    std::vector<std::string> options;
    std::size_t max_message = 0;
    bool named = false;
    bool duplex = false;
    bool reliable = false;
    bool tags = false;
    bool priorities = false;
    bool many_senders = false;
    bool many_receivers = false;
    bool pollable = false;
    bool descriptors = false;
    bool persistent = false;
    bool permissions = false;
    bool network = false;
    bool tells_close = false;
    bool tells_death = false;
};

// The name of every scheme that has channels.
inline std::vector<std::string> schemes() {
    std::vector<std::string> all;
    while (const char* name = nw_scheme_name(all.size())) {
        all.emplace_back(name);
    }
    return all;
}

// Checks an address, or a bare scheme such as "mq", and tells what its scheme can do. It opens
// nothing.
inline Capabilities capabilities(const std::string& address) {
    detail::Handle<nw_capabilities, nw_capabilities_free> owner;
    detail::check(nw_capabilities_of(detail::c_str(address), owner.slot()));
    const nw_capabilities& raw = *owner.get();
    Capabilities can;
    can.name = raw.name;
    can.options.assign(raw.options, raw.options + raw.option_count);
    can.max_message = raw.max_message;
    can.named = raw.named;
    can.duplex = raw.duplex;
    can.reliable = raw.reliable;
    can.tags = raw.tags;
    can.priorities = raw.priorities;
    can.many_senders = raw.many_senders;
    can.many_receivers = raw.many_receivers;
    can.pollable = raw.pollable;
    can.descriptors = raw.descriptors;
    can.persistent = raw.persistent;
    can.permissions = raw.permissions;
    can.network = raw.network;
    can.tells_close = raw.tells_close;
    can.tells_death = raw.tells_death;
    return can;
}

}  // namespace nearwire

#endif
