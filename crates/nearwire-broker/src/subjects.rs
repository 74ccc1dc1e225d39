//! Which subscriptions a subject matches.

use std::collections::{BTreeSet, HashMap};

use nearwire_wire::nats::tokens;
use slab::Slab;

/// A tree with a level for each token. Wildcards are tokens like any other.
pub struct Subjects {
    nodes: Slab<Node>,
    /// Goes up with every change, so that matches can be kept until then.
    pub version: u64,
}

#[derive(Default)]
struct Node {
    children: HashMap<Box<[u8]>, usize>,
    subscriptions: BTreeSet<usize>,
}

const ROOT: usize = 0;

impl Subjects {
    pub fn new() -> Self {
        Self { nodes: [(ROOT, Node::default())].into_iter().collect(), version: 1 }
    }

    pub fn insert(&mut self, pattern: &[u8], subscription: usize) {
        let node = tokens(pattern).fold(ROOT, |node, token| {
            self.child(node, token).unwrap_or_else(|| {
                let child = self.nodes.insert(Node::default());
                self.nodes[node].children.insert(token.into(), child);
                child
            })
        });
        self.nodes[node].subscriptions.insert(subscription);
        self.version += 1;
    }

    pub fn remove(&mut self, pattern: &[u8], subscription: usize) {
        let (mut path, mut node) = (Vec::new(), ROOT);
        for token in tokens(pattern) {
            path.push((node, token));
            let Some(child) = self.child(node, token) else { return };
            node = child;
        }
        self.nodes[node].subscriptions.remove(&subscription);
        while self.nodes[node].subscriptions.is_empty() && self.nodes[node].children.is_empty() {
            let Some((parent, token)) = path.pop() else { break };
            self.nodes.remove(node);
            self.nodes[parent].children.remove(token);
            node = parent;
        }
        self.version += 1;
    }

    /// Adds the matches to `found`. A subject with an empty token has none.
    pub fn find(&self, subject: &[u8], found: &mut Vec<usize>) {
        if tokens(subject).any(<[u8]>::is_empty) {
            return;
        }
        let (mut first, mut others) = (Some((ROOT, tokens(subject))), Vec::new());
        while let Some((node, mut rest)) = first.take().or_else(|| others.pop()) {
            let Some(token) = rest.next() else {
                found.extend(&self.nodes[node].subscriptions);
                continue;
            };
            if let Some(all) = self.child(node, b">") {
                found.extend(&self.nodes[all].subscriptions);
            }
            others.extend(self.child(node, b"*").map(|any| (any, rest.clone())));
            let exact = self.child(node, token).filter(|_| token != b"*" && token != b">");
            first = exact.map(|child| (child, rest));
        }
    }

    fn child(&self, node: usize, token: &[u8]) -> Option<usize> {
        self.nodes[node].children.get(token).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &[&str], subject: &[&str]) -> bool {
        match (pattern, subject) {
            ([">"], [_, ..]) | ([], []) => true,
            ([first, pattern @ ..], [token, subject @ ..]) => {
                (*first == "*" || first == token) && matches(pattern, subject)
            }
            _ => false,
        }
    }

    #[test]
    fn it_finds_what_a_plain_comparison_does_and_leaves_no_node() {
        let (mut random, mut subjects) = (fastrand::Rng::with_seed(1), Subjects::new());
        let mut make = || {
            let mut tokens: Vec<_> =
                (0..random.u8(0..4)).map(|_| ["a", "b", "*"][random.usize(..3)]).collect();
            tokens.push(["a", "b", "*", ">"][random.usize(..4)]);
            tokens
        };
        let patterns: Vec<_> = (0..200).map(|_| make()).collect();
        (0..).zip(&patterns).for_each(|(key, it)| subjects.insert(it.join(".").as_bytes(), key));
        for gone in 0..patterns.len() {
            let (subject, mut found) = (make(), Vec::new());
            subjects.find(subject.join(".").as_bytes(), &mut found);
            found.sort();
            let wanted = (gone..patterns.len()).filter(|&key| matches(&patterns[key], &subject));
            assert_eq!(found, wanted.collect::<Vec<_>>(), "{subject:?}");
            subjects.remove(patterns[gone].join(".").as_bytes(), gone);
        }
        assert_eq!(subjects.nodes.len(), 1);
    }
}
