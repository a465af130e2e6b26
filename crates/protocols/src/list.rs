//! Turns the list of protocols into the two enums that the rest of the program uses.

/// The first is the default. A protocol's name is that of its module.
macro_rules! protocols {
    ($($variant:ident in $module:ident),+ $(,)?) => {
        /// A protocol by its name alone.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum Protocol {
            $($variant),+
        }

        impl Protocol {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($module)),+
                }
            }

            pub fn facts(self) -> Facts {
                match self {
                    $(Self::$variant => $module::Spec::FACTS),+
                }
            }

            fn read_inputs(self, inputs: Inputs) -> shortwire_base::Result<ProtocolSpec> {
                match self {
                    $(Self::$variant => Spec::new(inputs).map(ProtocolSpec::$variant)),+
                }
            }
        }

        /// A protocol, with all that its requests are made of.
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        pub enum ProtocolSpec {
            $($variant($module::Spec)),+
        }

        impl ProtocolSpec {
            pub fn protocol(&self) -> Protocol {
                match self {
                    $(Self::$variant(_) => Protocol::$variant),+
                }
            }

            /// `None` where the protocol doesn't let the user choose them.
            pub fn sizes(&self) -> Option<Sizes> {
                match self {
                    $(Self::$variant(spec) => spec.sizes()),+
                }
            }

            /// Makes a new codec for `user`, whose code is then compiled for that very type.
            pub fn with_codec<W: WithCodec>(&self, context: Context, user: W) -> W::Output {
                match self {
                    $(Self::$variant(spec) => user.call(spec.codec(context))),+
                }
            }
        }
    };
}
