// Messages that are written in place: as bytes, as an array, or as several by name.
#ifndef NEARWIRE_LOAN_HPP
#define NEARWIRE_LOAN_HPP

#include <cstring>

#include "arrays.hpp"

namespace nearwire {

// A message being written in place. Destroyed instead of sent, it sends nothing.
class Loan : public detail::Handle<nw_loan, nw_loan_free> {
public:
    using Handle::Handle;

    std::uint8_t* data() const noexcept { return static_cast<std::uint8_t*>(nw_loan_data(get())); }
    std::size_t size() const noexcept { return nw_loan_size(get()); }
    std::uint8_t* begin() const noexcept { return data(); }
    std::uint8_t* end() const noexcept { return data() + size(); }

    void truncate(std::size_t size) { detail::check(nw_loan_truncate(get(), size)); }
};

// A loan that has an array's header, and room for its items.
template <class T>
class ArrayLoan : public Loan {
public:
    ArrayLoan(Loan loan, const nw_array& layout)
        : Loan(std::move(loan)), items_(detail::result<void*>(nw_array_write, &layout, get())) {}

    // Null once the loan has been sent.
    T* items() const noexcept { return get() != nullptr ? static_cast<T*>(items_) : nullptr; }

    // How many items there are.
    std::size_t count() const noexcept {
        if (get() == nullptr) {
            return 0;
        }
        const auto bytes = static_cast<std::size_t>(end() - static_cast<std::uint8_t*>(items_));
        return bytes / sizeof(T);
    }

private:
    void* items_;
};

// A loan that has the headers and the metadata of named arrays, and room for their items.
class ArraysLoan : public Loan {
public:
    // Gets its memory from `lend(size)`. `meta` is JSON, or empty for none.
    template <class Lend>
    ArraysLoan(std::vector<ArraySpec> specs, const std::string& meta, Lend lend)
        : specs_(std::move(specs)), items_(specs_.size()) {
        std::vector<nw_named_array> arrays;
        arrays.reserve(specs_.size());
        for (const ArraySpec& spec : specs_) {
            arrays.push_back({detail::c_str(spec.name),
                              detail::layout_of(spec.shape, spec.dtype, spec.item_size)});
        }
        const char* json = meta.empty() ? nullptr : detail::c_str(meta);
        Loan::operator=(
            lend(detail::result<std::size_t>(nw_arrays_size, arrays.data(), arrays.size(), json)));
        detail::check(nw_arrays_write(arrays.data(), arrays.size(), json, get(), items_.data()));
    }

    // The same, with a copy of each array's items.
    template <class Lend>
    static ArraysLoan copy_of(const std::vector<ArrayToCopy>& arrays, const std::string& meta,
                              Lend lend) {
        std::vector<ArraySpec> specs;
        specs.reserve(arrays.size());
        for (const ArrayToCopy& array : arrays) {
            specs.push_back(array.spec);
        }
        ArraysLoan loan(std::move(specs), meta, lend);
        for (std::size_t index = 0; index < arrays.size(); ++index) {
            const auto& [spec, items] = arrays[index];
            if (spec.count() == 0) {
                continue;
            }
            if (items == nullptr) {
                throw Error(NW_INVALID_ARGUMENT, EINVAL,
                            "nearwire: the items of the array \"" + spec.name + "\" are null");
            }
            std::memcpy(loan.items_[index], items, spec.count() * spec.item_size);
        }
        return loan;
    }

    // Throws unless an array of Ts has the name. For records, give their dtype again. Null once the
    // loan has been sent.
    template <class T>
    T* items(std::string_view name, const std::string& expected = dtype_of<T>()) const {
        if (get() == nullptr) {
            return nullptr;
        }
        const std::size_t index = index_of(name);
        detail::check_items<T>(specs_[index].dtype, specs_[index].item_size, items_[index],
                               expected);
        return static_cast<T*>(items_[index]);
    }

    // How many items an array has. 0 once the loan has been sent.
    std::size_t count(std::string_view name) const {
        return get() != nullptr ? specs_[index_of(name)].count() : 0;
    }

private:
    std::size_t index_of(std::string_view name) const {
        for (std::size_t index = 0; index < specs_.size(); ++index) {
            if (specs_[index].name == name) {
                return index;
            }
        }
        throw Error(NW_NOT_FOUND, ENOENT,
                    "nearwire: the loan has no array \"" + std::string(name) + '"');
    }

    std::vector<ArraySpec> specs_;
    std::vector<void*> items_;
};

namespace detail {

// Adds loan_array() and loan_arrays() to a class that has loan().
template <class Self>
class Lender {
    auto lend() {
        return [this](std::size_t size) { return static_cast<Self&>(*this).loan(size); };
    }

public:
    template <class T>
    ArrayLoan<T> loan_array(const Shape& shape, const std::string& dtype = dtype_of<T>()) {
        const nw_array layout = layout_of<T>(shape, dtype);
        const auto size = result<std::size_t>(nw_array_size, &layout);
        return {static_cast<Self&>(*this).loan(size), layout};
    }

    // Lends one message for several arrays, each from array_of(). `meta` is JSON, or empty for
    // none.
    ArraysLoan loan_arrays(std::vector<ArraySpec> specs, const std::string& meta = "") {
        return {std::move(specs), meta, lend()};
    }

protected:
    ArraysLoan copy_arrays(const std::vector<ArrayToCopy>& arrays, const std::string& meta) {
        return ArraysLoan::copy_of(arrays, meta, lend());
    }
};

}  // namespace detail

}  // namespace nearwire

#endif
