//! Logging in by signing the server's nonce, with the files of `?creds` and `?nkey`.

pub use self::imp::Signer;

#[cfg(feature = "nkeys")]
mod imp {
    use data_encoding::BASE64URL_NOPAD;
    use nkeys::KeyPair;
    use serde_json::Value;

    use crate::address::Address;
    use crate::error::{Error, Result};
    use crate::transport::remote::key_file::KeyFile;

    pub struct Signer {
        key: KeyPair,
        /// What the user's account says of that key.
        jwt: Option<String>,
    }

    /// Both kinds of file have each value on a line of its own, with any notes around it.
    fn line_of(file: &KeyFile, is_wanted: fn(&str) -> bool) -> Option<&str> {
        file.text.lines().map(str::trim).find(|line| is_wanted(line) && !line.contains(' '))
    }

    impl Signer {
        /// `None` if the address has neither option. With both, the seed is that of `?nkey`.
        pub fn of(address: &Address) -> Result<Option<Self>> {
            let (creds, nkey) = (KeyFile::read(address, "creds")?, KeyFile::read(address, "nkey")?);
            let Some(with_seed) = nkey.as_ref().or(creds.as_ref()) else { return Ok(None) };
            let jwt = creds.as_ref().map(|creds| {
                // That is how `{"` begins in Base64.
                line_of(creds, |line| line.starts_with("eyJ")).map(String::from).ok_or_else(|| {
                    creds.fault("has no user's JWT").remedy("give a seed alone as ?nkey=PATH")
                })
            });
            let jwt = jwt.transpose()?;
            let seed = line_of(with_seed, |line| line.starts_with("SU"))
                .ok_or_else(|| with_seed.fault("has no user's seed, a line that begins with SU"))?;
            let key =
                KeyPair::from_seed(seed).map_err(|_| with_seed.fault("has a damaged seed"))?;
            Ok(Some(Self { key, jwt }))
        }

        /// Adds who this is, and the proof, to the fields of a CONNECT line.
        pub fn sign(&self, nonce: &str, connect: &mut Value) -> Result<()> {
            let signature = self.key.sign(nonce.as_bytes());
            let signature = signature.map_err(|error| Error::invalid_address(error.to_string()))?;
            connect["sig"] = BASE64URL_NOPAD.encode(&signature).into();
            match &self.jwt {
                Some(jwt) => connect["jwt"] = jwt.as_str().into(),
                None => connect["nkey"] = self.key.public_key().into(),
            }
            Ok(())
        }
    }
}

#[cfg(not(feature = "nkeys"))]
mod imp {
    use serde_json::Value;

    use crate::address::Address;
    use crate::error::{Error, ErrorKind, Result};

    pub enum Signer {}

    impl Signer {
        pub fn of(address: &Address) -> Result<Option<Self>> {
            if address.option("creds").or(address.option("nkey")).is_none() {
                return Ok(None);
            }
            let error = Error::new(ErrorKind::Unsupported, "this program was built without NKeys");
            Err(error.remedy("turn on the nkeys feature of the nearwire crate"))
        }

        pub fn sign(&self, _: &str, _: &mut Value) -> Result<()> {
            match *self {}
        }
    }
}
