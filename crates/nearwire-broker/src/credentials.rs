//! What a peer must show, and whether what it has shown is right.

use std::fmt;

use subtle::ConstantTimeEq;

/// bcrypt ignores the rest of a longer secret.
const HASHED_LEN: usize = 72;
/// Each step doubles the time of a check, which at this cost is several seconds.
const MAX_COST: u32 = 16;

/// What a peer must show. A token or a password may be given as its bcrypt hash.
#[derive(Clone, PartialEq)]
pub enum Credentials {
    /// A token.
    Token(String),
    /// A user and a password.
    Password(String, String),
}

impl Credentials {
    fn secret(&self) -> &str {
        let (Self::Token(secret) | Self::Password(_, secret)) = self;
        secret
    }

    /// The secret, if it starts as a hash does, such as with `$2b$12$`. That is nats-server's rule.
    fn hash(&self) -> Option<&str> {
        let is_hash = matches!(
            self.secret().as_bytes(),
            [b'$', b'2', b'a' | b'b' | b'x' | b'y', b'$', b'0'..=b'9', b'0'..=b'9', b'$', ..]
        );
        is_hash.then(|| self.secret())
    }

    /// Refuses a hash that nobody could log in with.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let Some(hash) = self.hash() else { return Ok(()) };
        let damaged = "the bcrypt hash is damaged; it must be all 60 characters as they were made";
        match hash.parse::<bcrypt::HashParts>().map_err(|_| damaged)?.get_cost() {
            4..=MAX_COST => Ok(()),
            cost => Err(format!("the bcrypt hash has cost {cost}; make one with 4 to {MAX_COST}")),
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

/// What a peer has shown. A part that it has left out is empty.
#[derive(Default, PartialEq)]
pub struct Shown {
    pub token: Box<[u8]>,
    pub user: Box<[u8]>,
    pub password: Box<[u8]>,
}

impl Shown {
    /// A frame has a token, or a user and a password with a NUL between them.
    pub fn from_frame(payload: &[u8]) -> Self {
        match payload.iter().position(|&byte| byte == 0) {
            Some(at) => {
                let (user, password) = (payload[..at].into(), payload[at + 1..].into());
                Self { user, password, ..Self::default() }
            }
            None => Self { token: payload.into(), ..Self::default() },
        }
    }
}

/// The comparison of a secret with a hash, which is slow by design.
#[derive(Clone, PartialEq)]
pub struct HashCheck {
    hash: String,
    secret: Box<[u8]>,
}

impl HashCheck {
    pub fn run(&self) -> bool {
        bcrypt::verify(&self.secret, &self.hash).unwrap_or(false)
    }
}

pub enum Verdict {
    Right,
    Wrong,
    /// Only this check can tell.
    Needs(HashCheck),
}

/// Judges what peers show.
pub struct Verifier {
    pub wanted: Option<Credentials>,
    /// The secret that has matched the hash. No other can, so a hash is slow only until the first
    /// login. Neither a crowd that reconnects nor a stream of wrong guesses costs anything after it.
    proven: Option<Box<[u8]>>,
}

impl Verifier {
    pub fn new(wanted: Option<Credentials>) -> Self {
        Self { wanted, proven: None }
    }

    /// Compares in constant time, so that the time taken does not tell how much was right.
    pub fn judge(&self, shown: &Shown) -> Verdict {
        let Some(wanted) = &self.wanted else { return Verdict::Right };
        let (is_user, secret) = match wanted {
            Credentials::Token(_) => (1.into(), &*shown.token),
            Credentials::Password(user, _) => {
                (user.as_bytes().ct_eq(&shown.user), &*shown.password)
            }
        };
        let hashed_part = &secret[..secret.len().min(HASHED_LEN)];
        let is_secret = match (wanted.hash(), &self.proven) {
            (None, _) => wanted.secret().as_bytes().ct_eq(secret),
            (Some(_), Some(proven)) => proven.ct_eq(hashed_part),
            // bcrypt repeats a secret with NULs between, so `a\0a` would match the hash of `a`.
            (Some(_), None) if secret.is_empty() || secret.contains(&0) => return Verdict::Wrong,
            (Some(_), None) if !bool::from(is_user) => return Verdict::Wrong,
            (Some(hash), None) => {
                return Verdict::Needs(HashCheck { hash: hash.into(), secret: hashed_part.into() });
            }
        };
        if (is_user & is_secret).into() { Verdict::Right } else { Verdict::Wrong }
    }

    /// Takes note of a check that has passed, unless the hash has been replaced meanwhile.
    pub fn learn(&mut self, passed: &HashCheck) {
        if self.wanted.as_ref().and_then(Credentials::hash) == Some(&passed.hash) {
            self.proven = Some(passed.secret.clone());
        }
    }
}
