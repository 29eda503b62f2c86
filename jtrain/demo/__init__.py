"""`python -m jtrain`: a small image classifier, written with the public interface only."""
