//! A channel behaves as a `VecDeque` does.

use std::collections::VecDeque;

use nearwire::ErrorKind;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::pattern;

#[derive(Clone, Debug)]
enum Step {
    Send(usize),
    Loan(usize),
    SendLoan(usize),
    DropLoan(usize),
    Receive { keep: bool },
    DropMessage(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![4 => 0..130usize, 4 => 0..1100usize, 1 => 8100..8300usize, 1 => 0..300_000usize];
    prop_oneof![
        8 => size().prop_map(Step::Send),
        2 => size().prop_map(Step::Loan),
        2 => any::<usize>().prop_map(Step::SendLoan),
        1 => any::<usize>().prop_map(Step::DropLoan),
        8 => any::<bool>().prop_map(|keep| Step::Receive { keep }),
        3 => any::<usize>().prop_map(Step::DropMessage),
    ]
}

fn pick<T>(items: &mut Vec<T>, choice: usize) -> Option<T> {
    choice.checked_rem(items.len()).map(|index| items.swap_remove(index))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_channel_matches_a_queue(
        address in prop::sample::select(&["shm", "shm?capacity=4KiB", "shm?capacity=8KiB&copy"][..]),
        steps in prop::collection::vec(step(), 0..400),
    ) {
        let (mut tx, mut rx) = nearwire::channel(address).unwrap();
        let (mut queue, mut loans, mut kept) = (VecDeque::new(), Vec::new(), Vec::new());
        for (seed, step) in steps.into_iter().enumerate() {
            match step {
                Step::Send(size) => match tx.try_send(&pattern(seed, size)) {
                    Ok(()) => queue.push_back(pattern(seed, size)),
                    Err(error) => prop_assert!(error.kind() == ErrorKind::Full && !queue.is_empty()),
                },
                Step::Loan(size) => {
                    let mut loan = tx.loan(size).unwrap();
                    loan.copy_from_slice(&pattern(seed, size));
                    loans.push((loan, pattern(seed, size)));
                }
                // Sending a loan may block, so the queue must be short.
                Step::SendLoan(choice) if queue.len() < 2 => {
                    if let Some((loan, bytes)) = pick(&mut loans, choice) {
                        tx.send_loan(loan).unwrap();
                        queue.push_back(bytes);
                    }
                }
                Step::SendLoan(_) => {}
                Step::DropLoan(choice) => drop(pick(&mut loans, choice)),
                Step::Receive { keep } => {
                    let (message, expected) = (rx.try_recv().unwrap(), queue.pop_front());
                    prop_assert!(message.as_deref() == expected.as_deref());
                    kept.extend(message.zip(expected).filter(|_| keep));
                }
                Step::DropMessage(choice) => {
                    prop_assert!(pick(&mut kept, choice).is_none_or(|(message, bytes)| *message == bytes));
                }
            }
        }
        drop(tx);
        for bytes in queue {
            prop_assert!(*rx.recv().unwrap() == bytes);
        }
        prop_assert_eq!(rx.recv().unwrap_err().kind(), ErrorKind::Closed);
        prop_assert!(kept.iter().all(|(message, bytes)| **message == *bytes));
    }
}
