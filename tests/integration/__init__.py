"""Tripguard under real libraries, beside eager mode and stock torch.compile."""
