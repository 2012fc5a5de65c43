//! Strategies, and the settings and state of the built-in optimizers.

use crate::sys;

/// Who sums a set's gradients, and who updates its parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// Every rank gets the whole gradient, for an optimizer of its own.
    #[default]
    Allreduce,
    /// ZeRO stage 1: the set holds the parameters, and each rank updates its share.
    Sharded,
    /// ZeRO stage 2: a rank also keeps only its share of the gradients.
    ShardedGradients,
    /// The set holds the parameters, and servers sum and update.
    ParameterServer {
        /// By how many updates a worker may be ahead of the slowest. `Some(0)` is synchronous
        /// training, and `None` sets no bound.
        staleness: Option<u16>,
    },
    /// Servers sum; otherwise as `Allreduce`.
    BytePs,
}

impl Strategy {
    pub(crate) fn parts(self) -> (sys::ddp_strategy, i32) {
        match self {
            Self::Allreduce => (sys::DDP_STRATEGY_ALLREDUCE, 0),
            Self::Sharded => (sys::DDP_STRATEGY_SHARDED, 0),
            Self::ShardedGradients => (sys::DDP_STRATEGY_SHARDED_GRADIENTS, 0),
            Self::ParameterServer { staleness } => {
                (sys::DDP_STRATEGY_PARAMETER_SERVER, staleness.map_or(-1, i32::from))
            }
            Self::BytePs => (sys::DDP_STRATEGY_BYTEPS, 0),
        }
    }
}

/// The settings of one update, with the arithmetic and defaults of `torch.optim`, except that weight
/// decay starts at 0. The update refuses a setting that its optimizer does not have.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
#[must_use]
pub struct Optimizer(sys::ddp_optimizer);

impl Optimizer {
    fn new(kind: sys::ddp_optimizer_kind, learning_rate: f64) -> Self {
        Self(sys::ddp_optimizer { kind, learning_rate, ..Default::default() })
    }

    /// Stochastic gradient descent.
    pub fn sgd(learning_rate: f64) -> Self {
        Self::new(sys::DDP_SGD, learning_rate)
    }

    /// Adam, whose weight decay is added to the gradient.
    pub fn adam(learning_rate: f64) -> Self {
        Self::new(sys::DDP_ADAM, learning_rate)
    }

    /// Adam with decoupled weight decay.
    pub fn adamw(learning_rate: f64) -> Self {
        Self::new(sys::DDP_ADAMW, learning_rate)
    }

    /// For any optimizer.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self(sys::ddp_optimizer { weight_decay, ..self.0 })
    }

    /// For SGD.
    pub fn momentum(self, momentum: f64) -> Self {
        Self(sys::ddp_optimizer { momentum, ..self.0 })
    }

    /// For SGD with momentum.
    pub fn dampening(self, dampening: f64) -> Self {
        Self(sys::ddp_optimizer { dampening, ..self.0 })
    }

    /// For SGD with momentum.
    pub fn nesterov(self) -> Self {
        Self(sys::ddp_optimizer { nesterov: 1, ..self.0 })
    }

    /// For Adam; by default 0.9 and 0.999.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        let set = self.0.set | sys::DDP_OPTIMIZER_SET_BETA1 | sys::DDP_OPTIMIZER_SET_BETA2;
        Self(sys::ddp_optimizer { set, beta1, beta2, ..self.0 })
    }

    /// For Adam; by default 1e-8.
    pub fn epsilon(self, epsilon: f64) -> Self {
        let set = self.0.set | sys::DDP_OPTIMIZER_SET_EPSILON;
        Self(sys::ddp_optimizer { set, epsilon, ..self.0 })
    }
}

/// A tensor's whole state in the built-in optimizers. When it is loaded, an empty moment is zero,
/// and an empty master leaves the parameter as it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OptimizerState<T> {
    /// That the tensor has had.
    pub updates: u64,
    /// The parameter, before it is rounded to 16 bits.
    pub master: Vec<T>,
    /// Adam's, or SGD's momentum.
    pub first_moment: Vec<T>,
    /// Adam's.
    pub second_moment: Vec<T>,
}
