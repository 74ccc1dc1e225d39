//! Help with a mistyped scheme or option.

/// Lists the `known` words, and names the nearest to `typed` if it is near enough.
pub fn suggest(typed: &str, known: &[&str]) -> String {
    let typed = typed.to_lowercase();
    let distances = known.iter().map(|word| (strsim::osa_distance(&typed, word), word));
    match distances.min() {
        Some((distance, word)) if distance <= word.len().div_ceil(3).max(2) => {
            format!("did you mean {word:?}? The choices are {}", known.join(", "))
        }
        _ => format!("the choices are {}", known.join(", ")),
    }
}
